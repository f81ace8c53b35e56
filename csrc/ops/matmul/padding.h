// Matrix products whose rows miss the alignment that tensor cores need run on operands with padded rows.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Whether the program wants each half-precision product summed in one order, whatever its size. cuBLAS then
// rejects the calls that cuBLASLt does not take.
inline bool forbids_split_k(ScalarType dtype) {
  const at::Context& context = at::globalContext();
  return (dtype == at::kHalf ? context.allowFP16ReductionCuBLAS() : context.allowBF16ReductionCuBLAS()) ==
      at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
}

// For mm and addmm. False, with nothing done, if the op should run as stock eager.
bool run_aligned_matmul(const Call& call, const Rule& rule);

} // namespace eagerlayout
