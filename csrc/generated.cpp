#include "torch_headers.h"

#include <ranges>

#include "generated.h"
#include "values.h"

namespace eagerlayout {
namespace {

constexpr size_t kMaxTailOps = 4;

// What has yet to be stored gets a new allocation.
bool is_aligned(const NodePtr& node) {
  const std::optional<Location> location = locate(*node);
  if (!location) {
    return true;
  }
  const auto start = reinterpret_cast<uintptr_t>(location->buffer->storage.data());
  return (start + location->offset * c10::elementSize(node->dtype)) % kVectorBytes == 0;
}

// Whether a tail can read it with no pass that a pointwise kernel would have saved.
bool is_at_hand(const NodePtr& node) {
  const std::optional<Location> location = locate(*node);
  return location
      ? is_aligned(node) && same_layout(node->sizes, location->strides, channels_last_strides(node->sizes))
      : node->awaits_convolution;
}

} // namespace

bool extends_tail(const Node& node, const Links& tail) {
  const auto is_alike = [&](const NodePtr& input) {
    return input->dtype == node.dtype && input->sizes == node.sizes && is_at_hand(input);
  };
  return node.kind == Node::Kind::Pointwise && node.sizes.size() == 4 && tail.size() < kMaxTailOps &&
      std::ranges::all_of(node.inputs, is_alike);
}

Layer layer_of(const Node& convolution) {
  return {*convolution.call, convolution.inputs[0]->sizes, convolution.inputs[1]->sizes, convolution.dtype};
}

const Kernel* generated_kernel(const Chain& chain, const Links& tail, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const Layer layer = layer_of(convolution);
  if (!layer.is_generated() || !std::ranges::all_of(convolution.inputs, is_aligned)) {
    return nullptr;
  }
  Key key = layer.key(Layer::Result::Output, !chain.links.empty() || convolution.inputs.size() > 2);
  for (const Link& link : std::views::reverse(tail)) {
    key.append({link.node->primitive->id, static_cast<int64_t>(link.operand)});
  }
  return kernel_of(find_plan(key, convolution.device, policy), policy);
}

at::Tensor launch_generated(
    const Kernel& kernel,
    const Node& convolution,
    const at::Tensor& weight,
    const NodePtr& bias,
    const Links& tail,
    const Policy& policy) {
  const Dims &sizes = convolution.sizes, &image = convolution.inputs[0]->sizes;
  const int64_t channels = sizes[1], positions = layer_of(convolution).positions(sizes);
  Arguments arguments{positions, channels};
  c10::SmallVector<at::Tensor, 6> operands;
  bool aligned = true;
  const auto pass = [&](at::Tensor operand) {
    arguments.push_back(reinterpret_cast<int64_t>(operand.const_data_ptr()));
    aligned &= arguments.back() % kVectorBytes == 0;
    operands.push_back(std::move(operand));
  };
  const auto pass_image = [&](const NodePtr& node) {
    pass(read_node_as(node, channels_last_strides(node->sizes), policy));
    arguments.push_back(node->sizes[1]);
  };
  for (const auto& [node, operand] : std::views::reverse(tail)) {
    for (size_t other = 0; other < node->inputs.size(); ++other) {
      if (other != operand) {
        pass_image(node->inputs[other]);
      }
    }
    for (size_t i = 0; i < node->scalars.size(); ++i) {
      arguments.push_back(scalar_argument(node->scalars[i], node->primitive->scalar_types[i]));
    }
  }
  // The output is allocated after whatever must be computed first.
  const size_t output_slot = arguments.size();
  arguments.append({0, channels});
  pass_image(convolution.inputs[0]);
  pass(weight);
  if (bias) {
    pass(read_node_as(bias, 1, policy));
  }
  if (!aligned) {
    return {};
  }
  arguments.append({image[2], image[3], sizes[2], sizes[3]});
  const c10::Storage output = allocate_storage(convolution.bytes(), convolution.device);
  arguments[output_slot] = reinterpret_cast<int64_t>(output.data());
  // One program for each tile.
  const int64_t tiles = divide_up(positions, kernel.x_block) * divide_up(channels, kernel.r_block);
  launch(kernel, {.x = tiles * kernel.x_block}, arguments, convolution.device);
  if (reporting) {
    report("fusion", kernel.name, convolution.bytes());
  }
  return make_tensor(output, convolution.dtype, {sizes, channels_last_strides(sizes)}, 0);
}

} // namespace eagerlayout
