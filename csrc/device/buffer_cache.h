// Allocates the buffers that fused kernels write. A norm's kernel has four or five small outputs, and an
// allocation and a free in torch's allocator cost half a launch, so freed small buffers are kept for reuse as
// "spares". Needs the Lock.
//
// Invariant: a spare was only ever used on the stream of the lane that owns the cache, and nothing else
// refers to it.
#pragma once

#include "base/common.h"

namespace eagerlayout {

c10::Storage make_buffer_storage(size_t bytes, c10::DataPtr memory);

class BufferCache {
 public:
  using Dropped = c10::SmallVector<c10::Storage, 1>;

  explicit BufferCache(c10::Device device) : device_(device) {}

  // The owning lane's stream must be current. With `is_late`, a new buffer gets late_memory().
  c10::Storage allocate(int64_t bytes, bool is_late);
  // Takes the storage as a spare, if it is small, make_buffer_storage() made it and nothing else refers to
  // it. Returns the storages to drop: that one, none, or all the spares if the cache was full.
  Dropped keep(c10::Storage storage);
  Dropped clear();

 private:
  const c10::Device device_;
  ska::flat_hash_map<int64_t, std::vector<c10::Storage>> by_size_;
  int64_t bytes_ = 0;
};

} // namespace eagerlayout
