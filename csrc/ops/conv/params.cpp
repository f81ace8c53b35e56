#include "ops/conv/params.h"

#include "base/tensors.h"
#include "ops/matmul/padding.h"

namespace eagerlayout {

Dims lifted_sizes(IntArrayRef sizes) {
  Dims lifted(sizes);
  if (lifted.size() == 3) {
    lifted.insert(lifted.begin() + 2, 1);
  }
  return lifted;
}

ConvolutionFlags ConvolutionFlags::now() {
  const at::Context& context = at::globalContext();
  return {
      context.benchmarkCuDNN(),
      context.deterministicCuDNN() || context.deterministicAlgorithms(),
      context.userEnabledCuDNN(),
      context.allowTF32CuDNN(at::Float32Op::CONV),
      context.userEnabledMkldnn()};
}

bool ConvolutionCall::is_matmul() const {
  // cuBLAS has its own conditions for determinism, and flags that the program meant only for its matmuls.
  return plan->as_matmul && std::ranges::all_of(padding, [](int64_t amount) { return amount == 0; }) &&
      !flags.deterministic && !at::globalContext().allowFP16AccumulationCuBLAS() &&
      !forbids_split_k(at::kHalf) && !forbids_split_k(at::kBFloat16);
}

Operand ConvolutionCall::lift(Operand operand) const {
  if (operand.sizes.size() == 3) {
    // Keep any other strides: while a depthwise Triton kernel compiles, the library is given a weight in that
    // kernel's layout.
    const bool is_usual = same_layout(operand.sizes, operand.strides, layout(operand.sizes));
    operand.strides.insert(operand.strides.begin() + 2, operand.sizes[2] * operand.strides[2]);
    operand.sizes = lifted_sizes(operand.sizes);
    if (is_usual) {
      operand.strides = layout(operand.sizes);
    }
  }
  return operand;
}

Key ConvolutionCall::key() const {
  Key words{reinterpret_cast<int64_t>(plan.get()), groups, flags.bits() << 2 | transposed << 1 | generated};
  for (const Dims* parameter : {&stride, &padding, &dilation, &output_padding}) {
    words.append(*parameter);
  }
  return words;
}

} // namespace eagerlayout
