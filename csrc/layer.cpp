#include "torch_headers.h"

#include "buffers.h"
#include "layer.h"
#include "node.h"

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

bool Layer::fits_kernel() const {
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
  return call.is_generated_depthwise() ? Dims{1, 1, weight[3] * weight[0], weight[0]} : call.layout(weight);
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

at::Tensor Layer::run(const Kernel& kernel, Result result, const Operands& operands) const {
  const at::Tensor& source = operands.source;
  const int64_t source_address = address_of(source), other_address = address_of(operands.other);
  const int64_t bias_address = operands.bias ? address_of(*operands.bias) : 0;
  if ((source_address | other_address | bias_address) % kVectorBytes != 0) {
    return {};
  }
  // A position is a pixel, or a strip of them if the kernel is depthwise.
  const IntArrayRef windows = result == Result::InputGradient ? image : call.output_sizes;
  const int64_t channels = windows[1];
  const int64_t positions = windows[0] * divide_up(windows[2], call.groups > 1 ? kStripRows : 1) * windows[3];
  const bool sums = result == Result::WeightGradient;
  const IntArrayRef sizes = sums ? weight : windows;
  const int64_t bytes = c10::multiply_integers(sizes) * source.itemsize();
  c10::Storage output = allocate_buffer(bytes, source.device());

  Arguments arguments{sums ? channels : positions, sums ? positions : channels};
  arguments.append(operands.tail.begin(), operands.tail.end());
  arguments.push_back(reinterpret_cast<int64_t>(output.data()));
  if (!sums) {
    arguments.push_back(channels);
  }
  arguments.append({source_address, source.size(1), other_address});
  if (operands.bias) {
    arguments.push_back(bias_address);
  }
  arguments.append({source.size(2), source.size(3), windows[2], windows[3]});
  // Each tile of channels is shared by programs that take a column of taps each, or else a tile of positions.
  const int64_t programs = sums ? divide_up(channels, kernel.x_block) * weight[3]
                                : divide_up(channels, kernel.r_block) * divide_up(positions, kernel.x_block);
  launch(kernel, {.x = programs * kernel.x_block, .r = positions}, arguments, source.device());
  if (reporting) {
    report("fusion", kernel.name, bytes);
  }
  return make_tensor(std::move(output), dtype, {sizes, channels_last_strides(sizes)}, 0);
}

} // namespace eagerlayout
