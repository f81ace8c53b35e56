// A one-shot callback before anyone gets a writable pointer to a storage.
#pragma once

#include "runtime.h"
#include "torch_versions.h"

namespace eagerlayout {

// The callback, defined by the write barrier. It runs under an exclusive Lock. If it throws, the storage
// stays armed.
void on_tripped(c10::StorageImpl& storage);

// A quick test that needs no lock. True also for a storage that torch itself made copy-on-write.
bool may_be_armed(const c10::StorageImpl& storage);

// The allocator that the storage had before it was ever armed.
const c10::Allocator* real_allocator(const c10::StorageImpl& storage);

// The rest need the Lock. `arm` needs an unarmed storage from the device's own allocator.
void arm(c10::StorageImpl& storage);
// Does nothing to a storage that has tripped.
void disarm(c10::StorageImpl& storage);

} // namespace eagerlayout
