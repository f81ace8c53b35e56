#include "ops/conv/im2col.h"

#include "ops/conv/triton_conv.h"

namespace eagerlayout {
namespace {

constexpr int64_t kChannelAlignment = 8;

NodePtr pad(NodePtr value, int64_t dim, int64_t before, int64_t after) {
  const auto zeros = [&](int64_t length) {
    Dims sizes = value->sizes;
    sizes[dim] = length;
    return make_constant(Number::of(0.0), sizes, value->dtype, value->device);
  };
  return before + after == 0 ? value : make_concat({zeros(before), value, zeros(after)}, dim);
}

// From (N, C, H, W) to (N, C * width, H, windows), with `width` rounded up to kChannelAlignment. Both the
// image and the weight are padded with zeros: a zero weight times a real pixel would spread that pixel's NaN.
NodePtr unfold(NodePtr value, int64_t width, int64_t step) {
  const Dims sizes = value->sizes, strides = row_major_strides(sizes);
  const int64_t windows = (sizes[3] - width) / step + 1, spare = -width & (kChannelAlignment - 1);
  const Dims view_sizes{sizes[0], sizes[1], width, sizes[2], windows};
  const Dims view_strides{strides[0], strides[1], 1, strides[2], step};
  NodePtr rows = pad(make_view(std::move(value), strides, {view_sizes, view_strides}, 0), 2, 0, spare);
  return make_reshape(std::move(rows), {sizes[0], sizes[1] * (width + spare), sizes[2], windows});
}

} // namespace

Im2col::Im2col(const ConvolutionCall& original, NodePtr image, NodePtr kernel) : call(original) {
  const int64_t width = kernel->sizes[3], padding = std::exchange(call.padding[1], 0);
  input = unfold(pad(std::move(image), 3, padding, padding), width, std::exchange(call.stride[1], 1));
  weight = unfold(std::move(kernel), width, 1);
  call.generated =
      call.generated && TritonConv{call, input->sizes, weight->sizes, input->dtype}.fits_kernel();
}

} // namespace eagerlayout
