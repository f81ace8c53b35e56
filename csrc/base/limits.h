// The runtime's thresholds. Their values and meanings are in eagerlayout/config/limits.py, and are copied
// here once.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// clang-format off
#define EAGERLAYOUT_LIMITS(_) \
  _(chain_depth) _(kernel_instructions) _(kernel_operands) _(fused_slices) _(retained_bytes) _(young_ops) \
  _(sweep_ops) _(decisions_per_op) _(kernel_slots) _(exact_shapes) _(weight_cache_bytes) _(spare_bytes) _(lent_bytes) \
  _(waiting_ops) _(pending_writes) _(foreach_elements) _(padded_matmul_extent)
// clang-format on

struct Limits {
#define EAGERLAYOUT_FIELD(name) int64_t name;
  EAGERLAYOUT_LIMITS(EAGERLAYOUT_FIELD)
#undef EAGERLAYOUT_FIELD
};
inline Limits limits;

} // namespace eagerlayout
