#include "torch_headers.h"

#include "buffers.h"
#include "recycled.h"

namespace eagerlayout {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMaxSpareBytes = 0;
#else
constexpr size_t kMaxSpareBytes = 64 << 10;
#endif
// The least that torch's GPU allocator hands out.
constexpr size_t kBlockBytes = 512;

// The type tells that allocate_buffer() made it.
struct BufferStorage final : c10::StorageImpl, Recycled<BufferStorage> {
  using StorageImpl::StorageImpl;
};

struct Spares {
  ska::flat_hash_map<int64_t, std::vector<c10::Storage>> by_kind;
  int64_t bytes = 0;
};

int64_t kind_of_buffer(int64_t bytes, c10::Device device) {
  return bytes << 16 | (device.is_cuda() ? device.index() + 1 : 0);
}

// A cell that becomes plain takes the memory out of its buffer.
bool is_reusable(const c10::Storage& storage) {
  const c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  return &typeid(impl) == &typeid(BufferStorage) && impl.nbytes() <= kMaxSpareBytes &&
      storage.use_count() == 1 && !impl.pyobj_slot()->load_pyobj() && impl.data() && impl.resizable() &&
      impl.data_ptr().get_deleter() == impl.allocator()->raw_deleter();
}

} // namespace

c10::Storage allocate_buffer(int64_t bytes, c10::Device device) {
  Spares& spares = immortal<Spares>();
  if (static_cast<size_t>(bytes) <= kMaxSpareBytes) {
    if (const auto found = spares.by_kind.find(kind_of_buffer(bytes, device));
        found != spares.by_kind.end() && !found->second.empty()) {
      c10::Storage spare = std::move(found->second.back());
      found->second.pop_back();
      spares.bytes -= std::max<int64_t>(bytes, kBlockBytes);
      return spare;
    }
  }
  return {c10::make_intrusive<BufferStorage>(
      c10::StorageImpl::use_byte_size_t(), bytes, allocator_of(device.type()), true)};
}

void retire_buffer(c10::Storage storage) {
  if (!storage || !is_reusable(storage)) {
    return;
  }
  Spares& spares = immortal<Spares>();
  const int64_t bytes = std::max(storage.nbytes(), kBlockBytes);
  if (spares.bytes + bytes > limits.spare_bytes || std::ssize(spares.by_kind) >= limits.exact_shapes) {
    free_spare_buffers();
  }
  spares.bytes += bytes;
  std::vector<c10::Storage>& alike = spares.by_kind[kind_of_buffer(storage.nbytes(), storage.device())];
  alike.push_back(std::move(storage));
}

void free_spare_buffers() {
  immortal<Spares>() = {};
}

} // namespace eagerlayout
