// Runs half-precision matmuls on operands with padded rows, when the original rows lack the alignment that
// tensor cores need.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Whether the program has turned split-K off for this dtype, so that each sum has one order whatever the
// sizes. cuBLAS then rejects the calls that cuBLASLt does not take.
inline bool forbids_split_k(ScalarType dtype) {
  const at::Context& context = at::globalContext();
  return (dtype == at::kHalf ? context.allowFP16ReductionCuBLAS() : context.allowBF16ReductionCuBLAS()) ==
      at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
}

// For mm and addmm. False, with nothing done, if the op should run as stock eager.
bool run_aligned_matmul(const Call& call, const Rule& rule);

} // namespace eagerlayout
