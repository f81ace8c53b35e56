#include "torch_headers.h"

#include "layer.h"
#include "plan.h"

namespace eagerlayout {
namespace {

// Indices have 32 bits, and those of the last tile run past the end.
constexpr double kMaxElements = 1 << 30;
// A column of taps is unrolled, and a longer one runs out of registers.
constexpr int64_t kMaxKernelHeight = 7;
// Each column of a weight's gradient takes counters from the workspace in plan.cpp.
constexpr int64_t kMaxKernelWidth = 1 << 10;
// Its partial sums must fit that workspace too.
constexpr int64_t kMaxDepthwiseWeights = 1 << 17;
// STRIP_ROWS in eagerlayout/kernels/depthwise.py.
constexpr int64_t kStripRows = 8;
// A strip costs the same however few of its rows exist, which up to here is less than a library call.
constexpr int64_t kMaxElementsInShortStrips = 1 << 20;

} // namespace

bool Layer::is_generated() const {
  // The backend stands in while a kernel compiles, and rounds differently.
  if (!call.route->generated || call.flags.deterministic) {
    return false;
  }
  const double padded = static_cast<double>(image[0] * image[1]) * (image[2] + 2.0 * call.padding[0]) *
      (image[3] + 2.0 * call.padding[1]);
  const int64_t outputs = c10::multiply_integers(call.output_sizes);
  const bool fills_strips = 2 * call.output_sizes[2] >= kStripRows || outputs <= kMaxElementsInShortStrips;
  const int64_t weights = c10::multiply_integers(weight);
  const bool fits = call.groups == 1 ? weights <= kMaxElements
                                     : weights <= kMaxDepthwiseWeights && weight[2] <= kMaxKernelHeight &&
          weight[3] <= kMaxKernelWidth && kStripRows % call.stride[0] == 0 && fills_strips;
  return fits && padded <= kMaxElements && outputs <= kMaxElements;
}

// A depthwise kernel reads each tap's weights as one row.
Dims Layer::weight_strides() const {
  return is_generated_depthwise() ? Dims{1, 1, weight[3] * weight[0], weight[0]} : call.layout(weight);
}

int64_t Layer::positions(IntArrayRef sizes) const {
  return sizes[0] * divide_up(sizes[2], call.groups > 1 ? kStripRows : 1) * sizes[3];
}

Key Layer::key(Result result, bool has_bias) const {
  Key key{
      static_cast<int64_t>(Schedule::Kind::Convolution),
      static_cast<int64_t>(result),
      static_cast<int64_t>(dtype),
      call.groups > 1,
      has_bias,
      result == Result::InputGradient ? weight[0] : image[1],
      result == Result::InputGradient ? image[1] : weight[0],
      weight[2],
      weight[3]};
  key.append(call.stride);
  key.append(call.padding);
  return key;
}

} // namespace eagerlayout
