#include "device/buffer_cache.h"

#include "base/limits.h"
#include "device/block.h"

namespace eagerlayout {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMaxSpareBytes = 0;
#else
constexpr size_t kMaxSpareBytes = 64 << 10;
#endif
// The smallest block that torch's CUDA caching allocator hands out.
constexpr size_t kBlockBytes = 512;

// A distinct type, which marks the storages that make_buffer_storage() made.
struct BufferStorage final : c10::StorageImpl, Pooled<BufferStorage> {
  using StorageImpl::StorageImpl;
};

// The storage may have no data: materialising a lazy storage moves the memory out of its buffer.
bool is_reusable(const c10::Storage& storage) {
  const c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  return &typeid(impl) == &typeid(BufferStorage) && impl.nbytes() <= kMaxSpareBytes &&
      storage.use_count() == 1 && !impl.pyobj_slot()->load_pyobj() && impl.resizable() &&
      (block_of(impl) || (impl.data() && impl.data_ptr().get_deleter() == impl.allocator()->raw_deleter()));
}

} // namespace

c10::Storage make_buffer_storage(size_t bytes, c10::DataPtr memory) {
  c10::Allocator* allocator = allocator_of(memory.device().type());
  return {c10::make_intrusive<BufferStorage>(
      c10::StorageImpl::use_byte_size_t(), bytes, std::move(memory), allocator, true)};
}

c10::Storage BufferCache::allocate(int64_t bytes, bool is_late) {
  if (static_cast<size_t>(bytes) <= kMaxSpareBytes) {
    if (const auto found = by_size_.find(bytes); found != by_size_.end() && !found->second.empty()) {
      c10::Storage spare = std::move(found->second.back());
      found->second.pop_back();
      bytes_ -= std::max<int64_t>(bytes, kBlockBytes);
      return spare;
    }
  }
  return make_buffer_storage(
      bytes, is_late ? late_memory(bytes, device_) : allocator_of(device_.type())->allocate(bytes));
}

BufferCache::Dropped BufferCache::keep(c10::Storage storage) {
  Dropped dropped;
  if (!is_reusable(storage)) {
    dropped.push_back(std::move(storage));
    return dropped;
  }
  const int64_t bytes = std::max(storage.nbytes(), kBlockBytes);
  if (bytes_ + bytes > limits.spare_bytes || std::ssize(by_size_) >= limits.exact_shapes) {
    dropped = clear();
  }
  bytes_ += bytes;
  std::vector<c10::Storage>& alike = by_size_[storage.nbytes()];
  alike.push_back(std::move(storage));
  return dropped;
}

BufferCache::Dropped BufferCache::clear() {
  Dropped dropped;
  for (auto& [bytes, alike] : std::exchange(by_size_, {})) {
    std::ranges::move(alike, std::back_inserter(dropped));
  }
  bytes_ = 0;
  return dropped;
}

} // namespace eagerlayout
