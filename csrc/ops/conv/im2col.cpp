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

// From (N, C, ..., W) to (N, C * width, ..., windows), with `width` rounded up to kChannelAlignment. Both the
// image and the weight are padded with zeros: a zero weight times a real pixel would spread that pixel's NaN.
NodePtr unfold(NodePtr value, int64_t width, int64_t step) {
  const Dims strides = row_major_strides(value->sizes);
  Dims sizes = value->sizes, view_strides = strides;
  sizes.back() = (sizes.back() - width) / step + 1;
  view_strides.back() = step;
  Dims view_sizes = sizes;
  view_sizes.insert(view_sizes.begin() + 2, width);
  view_strides.insert(view_strides.begin() + 2, 1);
  const int64_t spare = -width & (kChannelAlignment - 1);
  NodePtr rows = pad(make_view(std::move(value), strides, {view_sizes, view_strides}, 0), 2, 0, spare);
  sizes[1] *= width + spare;
  return make_reshape(std::move(rows), sizes);
}

} // namespace

Im2col::Im2col(const ConvolutionCall& original, NodePtr image, NodePtr kernel) {
  const auto narrow = std::make_shared<ConvolutionCall>(original);
  const int64_t last = kernel->sizes.size() - 1, width = kernel->sizes[last];
  const int64_t padding = std::exchange(narrow->padding.back(), 0);
  input =
      unfold(pad(std::move(image), last, padding, padding), width, std::exchange(narrow->stride.back(), 1));
  weight = unfold(std::move(kernel), width, 1);
  narrow->generated =
      narrow->generated && TritonConv{*narrow, input->sizes, weight->sizes, input->dtype}.fits_kernel();
  call = narrow;
}

NodePtr fold_weight_gradient(NodePtr gradient, IntArrayRef sizes) {
  const Dims unfolded = row_major_strides(gradient->sizes);
  Dims strides = unfolded;
  strides.back() = unfolded[1];
  strides[1] *= gradient->sizes[1] / sizes[1];
  return make_view(std::move(gradient), unfolded, {sizes, strides}, 0);
}

} // namespace eagerlayout
