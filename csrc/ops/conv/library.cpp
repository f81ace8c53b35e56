#include "ops/conv/library.h"

#include "base/report.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/profiler.h"

namespace eagerlayout {
namespace {

constexpr char kAsMatmul[] = "convolution_as_matmul";

// While our kernel for a grouped convolution compiles, the fallback is eager's contiguous kernel. For
// channels-last, cuDNN would launch once for each group, or compile a kernel for each new shape while the
// program waits.
struct BackendLayout {
  explicit BackendLayout(const ConvolutionCall& call) : contiguous(call.generated && call.groups > 1) {}

  at::Tensor enter(const at::Tensor& operand) const {
    return contiguous ? operand.clone(at::MemoryFormat::Contiguous) : operand;
  }
  at::Tensor leave(at::Tensor result) const {
    return contiguous && result.defined() ? result.contiguous(at::MemoryFormat::ChannelsLast)
                                          : std::move(result);
  }

  const bool contiguous;
};

} // namespace

void note_convolution(const ConvolutionCall& call, int64_t bytes) {
  counters.hidden_convs += call.hidden;
  if (process.reporting) {
    report("convolution", call.plan->label, bytes);
  }
}

at::Tensor as_rows(const at::Tensor& image) {
  const int64_t channels = image.size(1);
  return restride(image, {image.numel() / channels, channels}, {channels, 1});
}

at::Tensor as_columns(const at::Tensor& image) {
  const int64_t channels = image.size(1);
  return restride(image, {channels, image.numel() / channels}, {1, channels});
}

at::Tensor as_image(const at::Tensor& rows, IntArrayRef like) {
  Dims sizes(like);
  sizes[1] = rows.size(1);
  return restride(rows, sizes, channels_last_strides(sizes));
}

at::Tensor convolve(const ConvolutionCall& call, Tensors operands) {
  const at::Tensor &input = operands[0], &weight = operands[1], &bias = operands[2];
  if (call.is_matmul()) {
    const ProfiledAs row(kAsMatmul);
    const at::Tensor rows = as_rows(input), columns = as_columns(weight);
    return as_image(bias.defined() ? at::addmm(bias, rows, columns) : at::mm(rows, columns), input.sizes());
  }
  const BackendLayout layout(call);
  return layout.leave(
      at::_convolution(
          layout.enter(input),
          layout.enter(weight),
          bias,
          call.stride,
          call.padding,
          call.dilation,
          call.transposed,
          call.output_padding,
          call.groups,
          call.flags.benchmark && at::globalContext().benchmarkCuDNN(),
          call.flags.deterministic,
          call.flags.cudnn,
          call.flags.tf32));
}

std::array<at::Tensor, 3>
convolve_backward(const ConvolutionCall& call, Tensors operands, std::array<bool, 3> wanted) {
  const at::Tensor &grad = operands[0], &input = operands[1], &weight = operands[2];
  std::array<at::Tensor, 3> grads;
  const bool is_matmul = call.is_matmul();
  const bool input_by_matmul = is_matmul && std::exchange(wanted[0], false);
  const bool weight_by_matmul = is_matmul && std::exchange(wanted[1], false);
  if (wanted[0] || wanted[1] || wanted[2]) {
    const BackendLayout layout(call);
    // A profile has counted the program's own call, and does not count a redispatch.
    std::tie(grads[0], grads[1], grads[2]) = at::_ops::convolution_backward::redispatch(
        c10::DispatchKeySet(grad.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        layout.enter(grad),
        layout.enter(input),
        layout.enter(weight),
        c10::fromIntArrayRefSlow(call.output_sizes[1]),
        c10::fromIntArrayRefSlow(call.stride),
        c10::fromIntArrayRefSlow(call.padding),
        c10::fromIntArrayRefSlow(call.dilation),
        call.transposed,
        c10::fromIntArrayRefSlow(call.output_padding),
        call.groups,
        wanted);
    grads[0] = layout.leave(std::move(grads[0]));
  }
  if (input_by_matmul) {
    const ProfiledAs row(kAsMatmul);
    grads[0] = as_image(at::mm(as_rows(grad), as_rows(weight)), input.sizes());
  }
  if (weight_by_matmul) {
    const ProfiledAs row(kAsMatmul);
    grads[1] = as_image(at::mm(as_columns(grad), as_rows(input)), weight.sizes());
  }
  return grads;
}

NodePtr result_node(Operand result, IntArrayRef sizes) {
  TORCH_INTERNAL_ASSERT(result.sizes == lifted_sizes(sizes));
  if (sizes.size() == 3) {
    result.sizes = Dims(sizes);
    result.strides.erase(result.strides.begin() + 2);
  }
  return make_buffer(std::move(result));
}

NodePtr convolution_result(const ConvolutionCall& call, Operand result, IntArrayRef sizes, NodePtr bias) {
  NodePtr node = result_node(std::move(result), sizes);
  node->from_hidden = call.hidden;
  if (!bias) {
    return node;
  }
  Dims shape(sizes.size() - 1, 1);
  shape[0] = sizes[1];
  return make_pointwise(*call.plan->add_bias, sizes, {node, make_reshape(std::move(bias), shape)}, {});
}

} // namespace eagerlayout
