#include "ops/conv/triton_conv.h"

#include "base/state.h"
#include "base/tensors.h"
#include "device/queue.h"
#include "eval/kernel_launch.h"

namespace eagerlayout {
namespace {

// Indices have 32 bits, and those of the last tile run past the end.
constexpr double kMaxElements = 1 << 30;
// The kernel unrolls a column of filter taps, and a longer column runs out of registers.
constexpr int64_t kMaxKernelHeight = 7;
// Each filter column of a weight's gradient takes counters from the Workspace in device/queue.h.
constexpr int64_t kMaxKernelWidth = 1 << 10;
// The partial sums of that gradient must fit the Workspace too.
constexpr int64_t kMaxDepthwiseWeights = 1 << 17;
// A depthwise kernel computes strips: columns of this many pixels. Must equal STRIP_ROWS in
// eagerlayout/codegen/triton/conv_depthwise.py.
constexpr int64_t kStripRows = 8;
// A strip costs the same however few of its rows exist. Up to this output size, that waste costs less than a
// library call.
constexpr int64_t kMaxElementsInShortStrips = 1 << 20;
// A dense kernel also multiplies the taps that fall outside the image. Where most do, as in a transposed
// convolution from one pixel to a whole map, it is limited to this many multiplications.
constexpr double kMaxMostlyEmptyProducts = 1 << 30;

// An image's sizes as a kernel sees them. A batch of sequences is one image with a row for each, so that it
// fills a depthwise kernel's strips.
struct Image {
  Image(const ConvolutionCall& call, IntArrayRef sizes)
      : samples(call.is_1d() ? 1 : sizes[0]),
        channels(sizes[1]),
        height(sizes[call.is_1d() ? 0 : 2]),
        width(sizes.back()) {}

  int64_t samples, channels, height, width;
};

int64_t filter_height(IntArrayRef weight) {
  return weight.size() == 3 ? 1 : weight[2];
}

// A transposed convolution is the input gradient of an ordinary one, with input and output swapped.
TritonConv::Result as_ordinary(const ConvolutionCall& call, TritonConv::Result result) {
  using enum TritonConv::Result;
  return !call.transposed || result == WeightGradient ? result : result == Output ? InputGradient : Output;
}

bool multiplies_mostly_zeros(const TritonConv& triton) {
  const ConvolutionCall& call = triton.call;
  const double in = c10::multiply_integers(triton.image.slice(2));
  const double out = c10::multiply_integers(IntArrayRef(call.output_sizes).slice(2));
  const double stride = call.stride[0] * call.stride[1];
  const auto [fewer, more] =
      call.transposed ? std::minmax({in, out / stride}) : std::minmax({in / stride, out});
  return more > 4 * fewer &&
      more * triton.image[0] * c10::multiply_integers(triton.weight) > kMaxMostlyEmptyProducts;
}

} // namespace

bool TritonConv::fits_kernel() const {
  const auto fits_padded = [&](const Image& each) {
    const double area = (each.height + 2.0 * call.padding[0]) * (each.width + 2.0 * call.padding[1]);
    return static_cast<double>(each.samples * each.channels) * area <= kMaxElements;
  };
  const Image output(call, call.output_sizes);
  const int64_t outputs = c10::multiply_integers(call.output_sizes);
  const bool fills_strips = 2 * output.height >= kStripRows || outputs <= kMaxElementsInShortStrips;
  const int64_t weights = c10::multiply_integers(weight);
  const bool fits = !call.is_depthwise
      ? weights <= kMaxElements && !multiplies_mostly_zeros(*this)
      : weights <= kMaxDepthwiseWeights && filter_height(weight) <= kMaxKernelHeight &&
          weight.back() <= kMaxKernelWidth && kStripRows % call.stride[0] == 0 && fills_strips;
  return fits && fits_padded({call, image}) && fits_padded(output);
}

bool TritonConv::wants_kernel(Result result) const {
  const ConvPlan& plan = *call.plan;
  if (!call.generated || (result == Result::WeightGradient && !plan.generates_weight_gradient)) {
    return false;
  }
  return plan.launches_per_size == 0 ||
      (plan.launches_per_size > 0 && plan.shape_history.launches_left(image, plan.launches_per_size) > 0);
}

// A depthwise kernel reads each tap's weights as one row.
Dims TritonConv::weight_strides() const {
  if (!call.is_generated_depthwise()) {
    return call.layout(weight);
  }
  return call.is_1d() ? Dims{1, 1, weight[0]} : Dims{1, 1, weight[3] * weight[0], weight[0]};
}

Key TritonConv::key(Result result, bool has_bias) const {
  const int64_t in_channels = image[1], out_channels = call.output_sizes[1];
  const bool goes_back =
      result == Result::InputGradient || (result == Result::WeightGradient && call.transposed);
  Key key{
      static_cast<int64_t>(KernelKind::Convolution),
      static_cast<int64_t>(as_ordinary(call, result)),
      static_cast<int64_t>(dtype),
      call.groups,
      has_bias,
      goes_back ? out_channels : in_channels,
      goes_back ? in_channels : out_channels,
      filter_height(weight),
      weight.back()};
  key.append(call.stride);
  key.append(call.padding);
  return key;
}

Operand TritonConv::run(const Kernel& kernel, Result result, const Operands& operands, const Policy& policy)
    const {
  const bool sums = result == Result::WeightGradient, swaps = sums && call.transposed;
  const Operand &source = swaps ? operands.other : operands.source,
                &other = swaps ? operands.source : operands.other;
  const auto is_misaligned = [](const Operand* operand) {
    return operand && operand->misalignment(kVectorBytes) != 0;
  };
  if (is_misaligned(&source) || is_misaligned(&other) || is_misaligned(operands.bias)) {
    return {};
  }
  const IntArrayRef window_sizes = result == Result::InputGradient || swaps ? image : call.output_sizes;
  const Image windows(call, window_sizes), read(call, source.sizes);
  // A position is one pixel. In a depthwise kernel it is a strip. In a dense kernel's strided input gradient
  // it is a tile of stride x stride pixels, one for each phase (offset modulo the stride).
  const bool is_depthwise = call.is_depthwise;
  const bool is_phased = !is_depthwise && as_ordinary(call, result) == Result::InputGradient;
  const int64_t down = is_phased ? call.stride[0] : 1, across = is_phased ? call.stride[1] : 1;
  const int64_t positions = windows.samples * divide_up(windows.height, is_depthwise ? kStripRows : down) *
      divide_up(windows.width, across);
  const int64_t channels = windows.channels;
  const Dims sizes = lifted_sizes(sums ? weight : window_sizes);
  const int64_t bytes = c10::multiply_integers(sizes) * c10::elementSize(dtype);
  const c10::Device device = source.storage.device();
  Operand output{Queue::of(device).allocate(bytes), nullptr, dtype, sizes, channels_last_strides(sizes)};

  KernelArguments arguments{{sums ? channels : positions, sums ? positions : channels}};
  if (operands.epilogue) {
    arguments.append(*operands.epilogue);
  }
  arguments.append(output, /*is_written=*/true);
  if (!sums) {
    arguments.words.push_back(channels);
  }
  arguments.append(source);
  arguments.words.push_back(read.channels);
  arguments.append(other);
  if (operands.bias) {
    arguments.append(*operands.bias);
  }
  arguments.words.append({read.height, read.width, windows.height, windows.width});

  // A dense kernel's tiles do not cross groups.
  const int64_t groups = is_depthwise ? 1 : call.groups;
  int64_t thread_blocks = groups * divide_up(channels / groups, sums ? kernel.x_block : kernel.r_block);
  if (!sums) {
    thread_blocks *= divide_up(positions, kernel.x_block) * down * across;
  } else {
    // Each thread block takes a column of taps if depthwise, or else one tap for a tile of input channels.
    thread_blocks *=
        weight.back() * (is_depthwise ? 1 : filter_height(weight) * divide_up(weight[1], kernel.x_block));
  }
  launch(kernel, {.x = thread_blocks * kernel.x_block, .r = positions}, arguments, device, policy);
  if (call.plan->launches_per_size > 0) {
    --call.plan->shape_history.launches_left(image, call.plan->launches_per_size);
  }
  if (process.reporting) {
    report("fusion", kernel.name, bytes);
  }
  return output;
}

} // namespace eagerlayout
