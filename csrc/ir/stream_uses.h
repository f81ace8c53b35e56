// Orders the uses of a plain storage on different streams, where ours came later than the program's own
// ordering allowed for: see device/streams.h. Needs the Lock.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Notes that the work which is being submitted to the lane uses the storage.
void note_use(BorrowedStorage& borrowed, Lane& lane, bool is_written);

// Makes the current stream wait for the noted uses that a read, or a write, must follow.
void follow_uses(const BorrowedStorage& borrowed, bool is_written);

// Whether a pending value of another stream reads the storage.
bool has_readers_elsewhere(const BorrowedStorage& borrowed);

// Keeps torch's allocator from giving the memory to another stream before the noted uses have finished. The
// storage must not be armed.
void delay_reuse(BorrowedStorage& borrowed, const c10::Storage& storage);

} // namespace eagerlayout
