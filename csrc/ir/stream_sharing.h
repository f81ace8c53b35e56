// What happens when the program passes a plain storage from one stream to another. Needs the Lock.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Notes that the storage's memory was allocated on the lane. Without this, it counts as the default lane's.
void note_allocated(const c10::Storage& storage, Lane& lane);

// Notes the work that gave a lazy storage its data, which all of that lane's later work may have read.
void note_filled(const c10::Storage& storage, Mark filled);

// Before an op uses the storage on the current stream.
void join_other_streams(const c10::Storage& storage, c10::function_ref<bool()> is_written);

// Has the host wait for all the noted uses of the storage.
void finish_uses(const c10::Storage& storage);

} // namespace eagerlayout
