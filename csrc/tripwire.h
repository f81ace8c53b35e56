// A one-shot callback before anyone gets a writable pointer to a storage. All that differs between torch
// versions is here.
#pragma once

#include <torch/version.h>

#include "runtime.h"

namespace eagerlayout {

// Whether growing a storage takes its tripwire off without tripping it.
constexpr bool kResizeDisarms = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 14;

#if __has_include(<c10/core/StorageMaterializer.h>)
#define EAGERLAYOUT_HAS_MATERIALIZER 1
#else
#define EAGERLAYOUT_HAS_MATERIALIZER 0
#endif

// Whether an armed storage may be asked for a writable pointer inside at::parallel_for.
constexpr bool kTripsInParallel = EAGERLAYOUT_HAS_MATERIALIZER;

// The callback, defined by the write barrier. It runs under the Lock. If it throws, the storage stays armed.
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
