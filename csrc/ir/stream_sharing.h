// Plain storages that the program passes between streams. Each has a home: the lane whose stream allocated
// it. A use on another stream first waits for our conflicting uses, and the home stream waits for the others
// before the memory is freed. Needs the Lock.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Sets the storage's home, which is otherwise the default lane.
void note_allocated(const c10::Storage& storage, Lane& lane);

// For `record_stream`, after which torch's allocator itself waits for the lane's stream.
void note_recorded(const c10::Storage& storage, Lane& lane);

// For a lazy storage that has become plain, through the marked work. Any later work of that lane may have
// read its data.
void note_filled(const c10::Storage& storage, Mark filled);

// Makes the current stream wait for the uses on other streams that conflict with an op's, and notes that use.
void join_other_streams(const c10::Storage& storage, c10::function_ref<bool()> is_written);
// Notes those uses again once the op has been issued, since an epoch may have ended before it was.
void finish_joins();

// Has the host wait for all the noted uses of the storage.
void finish_uses(const c10::Storage& storage);

} // namespace eagerlayout
