#include "ops/conv/triton_epilogue.h"

#include <ranges>

#include "base/tensors.h"
#include "device/kernel_cache.h"
#include "eval/evaluate.h"

namespace eagerlayout {
namespace {

// Enough for a norm with its casts, a residual add and an activation.
constexpr size_t kMaxEpilogueOps = 8;

// Mirrors eagerlayout.ir.convolution.Operand.
enum class OperandKind { Image, Channel, Single };

OperandKind kind_of(const Node& input, const Node& user) {
  return input.sizes == user.sizes ? OperandKind::Image
      : input.numel > 1            ? OperandKind::Channel
                                   : OperandKind::Single;
}

// A pending node counts as aligned, since it will get a new allocation.
bool starts_aligned(const NodePtr& node) {
  const std::optional<Location> location = locate(*node);
  if (!location) {
    return true;
  }
  const auto start = reinterpret_cast<uintptr_t>(location->buffer->storage.data());
  return (start + location->offset * c10::elementSize(node->dtype)) % kVectorBytes == 0;
}

// Whether an epilogue can read the node without an extra pass over memory, which a separate pointwise kernel
// would have avoided.
bool is_at_hand(const NodePtr& node) {
  const std::optional<Location> location = locate(*node);
  return location ? starts_aligned(node) &&
          same_layout(node->sizes, location->strides, channels_last_strides(node->sizes))
                  : node->awaits_extern;
}

bool fits_epilogue(const Link& link) {
  const Node& node = *link.node;
  return std::ranges::all_of(node.inputs, [&](const NodePtr& input) {
    return input->sizes == node.sizes ? is_at_hand(input)
                                      : varies_only_by_channel(*input, node) && starts_aligned(input);
  });
}

} // namespace

size_t count_affine(Links epilogue) {
  size_t count = 0;
  for (const Link& link : std::views::reverse(epilogue)) {
    if (is_affine(link)) {
      ++count;
    } else if (!link.node->has_role(Primitive::Role::Cast)) {
      break;
    }
  }
  return count;
}

TritonConv triton_conv_of(const ConvChain& chain) {
  const Node& convolution = *chain.convolution;
  return {chain.call, convolution.inputs[0]->sizes, convolution.inputs[1]->sizes, convolution.dtype};
}

const Kernel* generated_kernel(const ConvChain& chain, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const Links epilogue = chain.links;
  if (!chain.call.generated || chain.top().dtype != convolution.dtype || epilogue.size() > kMaxEpilogueOps ||
      !std::ranges::all_of(epilogue, fits_epilogue)) {
    return nullptr;
  }
  const TritonConv triton = triton_conv_of(chain);
  // A library can fuse a bias and a ReLU, but a norm would cost it another pass over the result.
  const bool saves_pass = chain.call.plan->generates_for_norm && count_affine(epilogue) > 0;
  if (!(saves_pass || triton.wants_kernel(TritonConv::Result::Output)) ||
      !std::ranges::all_of(convolution.inputs, starts_aligned)) {
    return nullptr;
  }
  Key key = triton.key(TritonConv::Result::Output, convolution.inputs.size() > 2);
  for (const auto& [node, operand] : std::views::reverse(epilogue)) {
    key.append({node->primitive->id, static_cast<int64_t>(operand)});
    for (size_t other = 0; other < node->inputs.size(); ++other) {
      if (const Node& input = *node->inputs[other]; other != operand) {
        key.append({static_cast<int64_t>(input.dtype), static_cast<int64_t>(kind_of(input, *node))});
      }
    }
  }
  return kernel_of(find_kernel_slot(key, convolution.device, policy), policy);
}

Operand launch_generated(
    const Kernel& kernel,
    const ConvChain& chain,
    const Operand& input,
    const Operand& weight,
    const NodePtr& bias,
    const Policy& policy) {
  Node& convolution = *chain.convolution;
  KernelArguments arguments;
  c10::SmallVector<Operand, kMaxEpilogueOps> others;
  for (const auto& [node, operand] : std::views::reverse(chain.links)) {
    for (size_t position = 0; position < node->inputs.size(); ++position) {
      const NodePtr& other = node->inputs[position];
      if (position == operand) {
        continue;
      }
      if (kind_of(*other, *node) == OperandKind::Image) {
        others.push_back(read_node_as(other, channels_last_strides(other->sizes), policy));
        arguments.append(others.back());
        arguments.words.push_back(node->sizes[1]);
        convolution.pass = std::max(convolution.pass, other->pass);
      } else {
        const Dims strides = row_major_strides(other->sizes);
        others.push_back(
            read_node_as(cached_weight(other, strides, convolution.pass, policy), strides, policy));
        arguments.append(others.back());
      }
    }
    for (size_t i = 0; i < node->scalars.size(); ++i) {
      arguments.words.push_back(scalar_argument(node->scalars[i], node->primitive->scalar_types[i]));
    }
  }
  if (std::ranges::any_of(
          others, [](const Operand& other) { return other.misalignment(kVectorBytes) != 0; })) {
    return {};
  }
  const Operand addend = bias ? read_node_as(bias, 1, policy) : Operand();
  return triton_conv_of(chain).run(
      kernel, TritonConv::Result::Output, {input, weight, bias ? &addend : nullptr, &arguments}, policy);
}

} // namespace eagerlayout
