// Orders the uses of a plain storage on different streams. The program's own ordering is right for eager's
// timing, but we may read, write and allocate later than that: see device/streams.h. Needs the Lock.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Finds or adds the lane's entry.
StreamUse& use_on(BorrowedStorage& borrowed, Lane& lane);

// Notes that the work which is being submitted to the lane uses the storage.
void note_use(BorrowedStorage& borrowed, Lane& lane, bool is_written);

// Makes the current stream wait for the noted uses that a read, or a write, must follow.
void follow_uses(const BorrowedStorage& borrowed, bool is_written);

} // namespace eagerlayout
