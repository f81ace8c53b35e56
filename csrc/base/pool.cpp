#include "base/pool.h"

#include <sys/mman.h>

namespace eagerlayout {

uintptr_t Arena::map() {
  constexpr size_t kHugePageBytes = 2 << 20;
  void* memory =
      mmap(nullptr, kBytes + kHugePageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return 0;
  }
  const uintptr_t start = (reinterpret_cast<uintptr_t>(memory) + kHugePageBytes - 1) & -kHugePageBytes;
  madvise(reinterpret_cast<void*>(start), kBytes, MADV_HUGEPAGE);
  return start;
}

void* Arena::take(size_t bytes) {
  bytes = (bytes + kLineBytes - 1) & -kLineBytes;
  const size_t offset = used_.fetch_add(bytes, std::memory_order_relaxed);
  return start_ && offset + bytes <= kBytes ? reinterpret_cast<void*>(start_ + offset) : nullptr;
}

} // namespace eagerlayout
