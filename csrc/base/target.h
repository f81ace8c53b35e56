// What computes fused kernels, and the planner's table for each kind of processor. The values and their
// meanings are in eagerlayout/config/targets.py, and are copied here once.
#pragma once

#include "base/common.h"

namespace eagerlayout {

enum class Backend { None, Aten, Triton, Cpp };

// clang-format off
#define EAGERLAYOUT_TILING(_) \
  _(deferred_elements) _(split_rows_below) _(split_row_length) _(split_columns_below) _(split_column_length) \
  _(summed_row_elements) _(tile_extent) _(shortest_loop) _(odd_row_elements) _(odd_row_length) \
  _(pads_reductions) _(vector) _(vector_bytes) _(narrow_index) _(persistent_row_length) _(widest_pointwise_tile) \
  _(widest_tile) _(many_columns) _(short_column)
// clang-format on

struct Tiling {
#define EAGERLAYOUT_FIELD(name) int64_t name;
  EAGERLAYOUT_TILING(EAGERLAYOUT_FIELD)
#undef EAGERLAYOUT_FIELD
};
inline Tiling gpu_tiling, cpu_tiling;

} // namespace eagerlayout
