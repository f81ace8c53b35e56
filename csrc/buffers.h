// Memory for the values that the runtime computes. A norm's kernel has four or five small results, and a trip
// to torch's allocator and back costs half a launch, so small buffers are kept as spares. Needs the Lock.
//
// Invariant: a spare was only ever used on its device's default stream, and nothing else refers to it.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// Needs OnDefaultStream.
c10::Storage allocate_buffer(int64_t bytes, c10::Device device);

// Drops a private node's storage, which may become a spare.
void retire_buffer(c10::Storage storage);

void free_spare_buffers();

} // namespace eagerlayout
