#include "device/free_hook.h"

namespace eagerlayout {
namespace {

std::atomic<FreeCallback> on_free = nullptr;

} // namespace

void HookedStorage::release_resources() {
  if (const FreeCallback callback = on_free.load(std::memory_order_relaxed); callback && device().is_cuda()) {
    callback(*this);
  }
  StorageImpl::release_resources();
}

void hook_free(c10::StorageImpl& storage, FreeCallback callback) {
  on_free.store(callback, std::memory_order_relaxed);
  if (typeid(storage) == typeid(c10::StorageImpl)) {
    static const auto* const model =
        new HookedStorage(c10::StorageImpl::use_byte_size_t(), 0, c10::DataPtr(), nullptr, false);
    change_type(storage, *model);
  }
}

} // namespace eagerlayout
