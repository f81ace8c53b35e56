// A convolution and its gradients as calls into cuDNN, cuBLAS or oneDNN.
#pragma once

#include "eval/library_call.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// Counts and reports a convolution that is about to run.
void note_convolution(const ConvolutionCall& call, int64_t bytes);

// as_rows() and as_columns() view a channels-last tensor as a matrix with one row, or one column, for each
// pixel. as_image() undoes as_rows(), given the batch and spatial sizes in `like`.
at::Tensor as_rows(const at::Tensor& image);
at::Tensor as_columns(const at::Tensor& image);
at::Tensor as_image(const at::Tensor& rows, IntArrayRef like);

// The library's convolution of a lifted input, weight and optional bias (see params.h). Needs no Lock.
at::Tensor convolve(const ConvolutionCall& call, Tensors operands);

inline auto convolution_call(const ConvolutionCall& call, c10::ArrayRef<Operand> operands) {
  return OwnCall{call.key(), operands, [held = call.shared_from_this()](Tensors tensors) {
                   return PreparedCall::Values{convolve(*held, tensors)};
                 }};
}

// The gradients of the input, the weight and the bias, from the lifted gradient, input and weight. Needs no
// Lock.
std::array<at::Tensor, 3>
convolve_backward(const ConvolutionCall& call, Tensors operands, std::array<bool, 3> wanted);

// A buffer node of shape `sizes` for a convolution's result, which may be lifted. Needs the Lock.
NodePtr result_node(Operand result, IntArrayRef sizes);

// The same, with a pending add of `bias` if given. Needs the Lock.
NodePtr convolution_result(const ConvolutionCall& call, Operand result, IntArrayRef sizes, NodePtr bias);

} // namespace eagerlayout
