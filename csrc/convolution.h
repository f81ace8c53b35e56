// Convolutions, forward and backward, in the layout that Python routes them to.
#pragma once

#include "node.h"
#include "route.h"

namespace eagerlayout {

// False, with nothing done, if the op should run as stock eager.
bool run_convolution(const Call& call, const Rule& rule);
bool run_convolution_backward(const Call& call, const Rule& rule);

// Counts and reports a convolution that is about to run.
void note_convolution(const ConvolutionCall& call, int64_t bytes);

// A channels-last tensor as a matrix with one row, or one column, for each position; and the way back, to an
// image with the positions of `like`.
at::Tensor as_rows(const at::Tensor& image);
at::Tensor as_columns(const at::Tensor& image);
at::Tensor as_image(const at::Tensor& rows, IntArrayRef like);

// The bare backend call on lifted operands. Needs no Lock.
at::Tensor convolve(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias);

// A node of shape `sizes` for a backend's result, plus `bias` if given. Needs the Lock.
NodePtr
convolution_result(const ConvolutionCall& call, const at::Tensor& result, IntArrayRef sizes, NodePtr bias);

} // namespace eagerlayout
