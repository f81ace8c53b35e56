// `linear` as one matmul and one autograd node. Torch dispatches views of the input and the weight, gives
// each a node, and dispatches more views in the backward pass. This calls the same matmuls on the same
// operands, and saves the same tensors in the same order, so a checkpoint may take one path and its
// recomputation the other.
#pragma once

#include "dispatch/shortcuts.h"

namespace eagerlayout {

// Returns nothing if the call should be dispatched as usual. The tensors must be ordinary, and the bias must
// have the weight's dtype and one element for each of its rows.
MaybeTensor run_linear(
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const at::Tensor& weight,
    const MaybeTensor& bias);

bool is_linear_backward(const torch::autograd::Node& node);

} // namespace eagerlayout
