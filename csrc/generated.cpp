#include "torch_headers.h"

#include <ranges>

#include "generated.h"
#include "values.h"

namespace eagerlayout {
namespace {

constexpr size_t kMaxTailOps = 4;

// What has yet to be stored gets a new allocation.
bool starts_aligned(const NodePtr& node) {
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
  return location ? starts_aligned(node) &&
          same_layout(node->sizes, location->strides, channels_last_strides(node->sizes))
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
  if (!layer.wants_kernel(Layer::Result::Output) ||
      !std::ranges::all_of(convolution.inputs, starts_aligned)) {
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
  const auto read_image = [&](const NodePtr& node) {
    return read_node_as(node, channels_last_strides(node->sizes), policy);
  };
  c10::SmallVector<int64_t, 16> arguments;
  c10::SmallVector<at::Tensor, kMaxTailOps> others;
  for (const auto& [node, operand] : std::views::reverse(tail)) {
    for (size_t other = 0; other < node->inputs.size(); ++other) {
      if (other != operand) {
        others.push_back(read_image(node->inputs[other]));
        arguments.append({address_of(others.back()), node->sizes[1]});
      }
    }
    for (size_t i = 0; i < node->scalars.size(); ++i) {
      arguments.push_back(scalar_argument(node->scalars[i], node->primitive->scalar_types[i]));
    }
  }
  if (std::ranges::any_of(
          others, [](const at::Tensor& other) { return address_of(other) % kVectorBytes != 0; })) {
    return {};
  }
  const at::Tensor input = read_image(convolution.inputs[0]);
  const at::Tensor addend = bias ? read_node_as(bias, 1, policy) : at::Tensor();
  return layer_of(convolution)
      .run(kernel, Layer::Result::Output, {input, weight, bias ? &addend : nullptr, arguments});
}

} // namespace eagerlayout
