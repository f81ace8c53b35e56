// The free hook: a callback that runs just before a storage frees its memory. It fires only while something
// holds a weak reference to the storage.
#pragma once

#include "base/common.h"

namespace eagerlayout {

using FreeCallback = void (*)(c10::StorageImpl&) noexcept;

// Has no fields, so that an existing StorageImpl can become one.
struct HookedStorage : c10::StorageImpl {
  using StorageImpl::StorageImpl;
  void release_resources() override;
};

// Installs the hook, for good, if the storage can have one. There is one callback for all. Needs the Lock.
void hook_free(c10::StorageImpl& storage, FreeCallback callback);

} // namespace eagerlayout
