// All that differs between torch versions.
#pragma once

#include <torch/version.h>

namespace eagerlayout {

constexpr bool torch_is_at_least(int major, int minor) {
  return TORCH_VERSION_MAJOR == major ? TORCH_VERSION_MINOR >= minor : TORCH_VERSION_MAJOR > major;
}

// Whether `linear` of a batch of matrices, with a bias, returns a view that autograd knows of.
constexpr bool kBiasedLinearReturnsView = !torch_is_at_least(2, 15);

// Whether growing a storage removes its write hook without firing it.
constexpr bool kResizeDisarms = torch_is_at_least(2, 15);

#if __has_include(<c10/core/StorageMaterializer.h>)
#define EAGERLAYOUT_HAS_MATERIALIZER 1
#else
#define EAGERLAYOUT_HAS_MATERIALIZER 0
#endif

// Whether an armed storage may be asked for a writable pointer inside at::parallel_for.
constexpr bool kTripsInParallel = EAGERLAYOUT_HAS_MATERIALIZER;

} // namespace eagerlayout
