#include "ops/conv/affine.h"

#include <ranges>

#include "device/queue.h"
#include "device/streams.h"
#include "eval/aten_fallback.h"
#include "eval/evaluate.h"
#include "ops/conv/onednn.h"

namespace eagerlayout {
namespace {

NodePtr zeros(IntArrayRef sizes, ScalarType dtype, c10::Device device) {
  return make_constant(Number::of(0.0), sizes, dtype, device);
}

// Applies the chain's ops to `value`, with their per-channel operands reshaped to `channel_shape`. With
// `linear`, applies only the scales and leaves out the shifts.
NodePtr apply_chain(const ConvChain& chain, NodePtr value, IntArrayRef channel_shape, bool linear) {
  for (const auto& [node, operand] : std::views::reverse(chain.links)) {
    const int addend = linear ? node->primitive->addends[operand] : -1;
    c10::SmallVector<NodePtr, 3> inputs;
    for (const NodePtr& input : node->inputs) {
      // A 0-dim operand must stay 0-dim, or it would change type promotion.
      const Dims shape = input->numel > 1 ? Dims(channel_shape) : Dims(!input->sizes.empty(), 1);
      inputs.push_back(
          inputs.size() == operand           ? value
              : std::ssize(inputs) == addend ? zeros(shape, input->dtype, input->device)
                                             : make_reshape(input, shape));
    }
    auto scalars = node->scalars;
    if (addend >= std::ssize(inputs)) {
      scalars[addend - inputs.size()] = Number::of(0.0);
    }
    value = make_pointwise(*node->primitive, value->sizes, inputs, scalars);
  }
  return value;
}

// The weight's shape as (groups, input channels if transposed or else 1, output channels, the rest).
Dims grouped_sizes(const ConvChain& chain) {
  const Node& convolution = *chain.convolution;
  const int64_t groups = chain.call.groups, channels = convolution.sizes[1];
  const Node& weight = *convolution.inputs[1];
  const int64_t inputs = chain.call.transposed ? weight.sizes[0] / groups : 1;
  return {groups, inputs, channels / groups, weight.numel / inputs / channels};
}

NodePtr folded_weight(const ConvChain& chain) {
  const NodePtr& weight = chain.convolution->inputs[1];
  const Dims sizes = grouped_sizes(chain);
  return make_reshape(
      apply_chain(chain, make_reshape(weight, sizes), {sizes[0], 1, sizes[2], 1}, true), weight->sizes);
}

NodePtr folded_bias(const ConvChain& chain) {
  const Node& convolution = *chain.convolution;
  const int64_t channels = convolution.sizes[1];
  const bool has_bias = convolution.inputs.size() > 2;
  return apply_chain(
      chain,
      has_bias ? NodePtr(convolution.inputs[2]) : zeros(channels, convolution.dtype, convolution.device),
      channels,
      false);
}

// Whether the chain has a norm in it. A norm's results may differ from eager's in their last bits anyway, so
// folding it need not preserve exact sums.
bool normalises(const ConvChain& chain) {
  return std::ranges::any_of(chain.links, [](const Link& link) { return link.node->from_rsqrt; });
}

// Whether some filter's weights all have few significant bits, as a box filter's do. Eager may sum those
// exactly, and the program may count on it. No learnt float32 filter has a zero low byte in every weight.
at::Tensor may_be_exact(const at::Tensor& filters) {
  const at::Tensor narrow = filters.to(at::kFloat).contiguous();
  const at::Tensor is_short = narrow.view(at::kInt).bitwise_and(0xff).eq(0) & narrow.eq(filters);
  return (is_short.all({1, 3}) & filters.ne(0).any({1, 3})).any();
}

// Whether the folded weight and bias differ from the chain only by rounding, and only where eager rounds too.
bool is_faithful(const ConvChain& chain, const at::Tensor& weight, const at::Tensor& bias) {
  const Dims sizes = grouped_sizes(chain);
  const at::Tensor filters = normalises(chain) ? at::Tensor() : evaluate_copy(*chain.convolution->inputs[1]);
  return read_flag(Queue::of(weight.device()).issue(LibraryCall{[&] {
    // An infinite weight would make a NaN of a sum that eager scales to infinity.
    at::Tensor verdict = weight.isfinite().all() & bias.isfinite().all();
    if (filters.defined()) {
      verdict &= ~may_be_exact(filters.reshape(sizes));
      // Reject a filter that folds to all zeros: eager's products with zero keep their signs.
      verdict &= weight.reshape(sizes).ne(0).any({1, 3}).all();
    }
    return verdict;
  }}));
}

CachedWeights fold_on_cpu(const ConvChain& chain, Node& weight_node, Node& bias_node, IntArrayRef strides) {
  const Node& convolution = *chain.convolution;
  const ConvolutionCall& call = chain.call;
  const at::Tensor scaled = evaluate_copy(weight_node), bias = evaluate_copy(bias_node).contiguous();
  if (!is_faithful(chain, scaled, bias)) {
    return {};
  }
  return Queue::of(c10::kCPU).issue(LibraryCall{[&] {
    const at::Tensor weight = to_tensor(call.lift(
        private_operand(at::empty_strided(scaled.sizes(), strides, scaled.options()).copy_(scaled))));
    return call.plan->prepacks ? prepack(call, weight, bias, convolution.inputs[0]->sizes)
                               : CachedWeights{weight, bias};
  }});
}

// Reading the verdict from a GPU costs a synchronisation, so it is cached until an op writes to the weights.
// A chain with a norm is not checked.
bool may_fold_on_gpu(const ConvChain& chain, Node& weight, Node& bias, const Policy& policy) {
  if (normalises(chain)) {
    return true;
  }
  // A graph is replayed with weights that nothing could check.
  if (weight.lane.capture) {
    return false;
  }
  WeightKey key(/*by_contents=*/false);
  const auto judge = [&] {
    return CachedWeights{.is_faithful = is_faithful(chain, evaluate_copy(weight), evaluate_copy(bias))};
  };
  return key.add(weight) && key.add(bias) &&
      find_or_make(key, Admit::Borrowed, 0, policy, judge).value_or(CachedWeights{}).is_faithful;
}

} // namespace

bool varies_only_by_channel(const Node& operand, const Node& output) {
  const int64_t channel = 1 - static_cast<int64_t>(output.sizes.size() - operand.sizes.size());
  return operand.numel == 1 || (channel >= 0 && operand.numel == operand.sizes[channel]);
}

bool is_affine(const Link& link) {
  const Node& node = *link.node;
  const NodePtr& side = node.inputs[link.operand];
  const auto is_constant = [&](const NodePtr& input) {
    return input == side || varies_only_by_channel(*input, node);
  };
  return has_bit(node.primitive->affine_inputs, link.operand) && !node.has_role(Primitive::Role::Cast) &&
      side->sizes == node.sizes && std::ranges::all_of(node.inputs, is_constant);
}

bool can_fold(Links links) {
  return std::ranges::all_of(links, [](const Link& link) {
    const Node &node = *link.node, &side = *node.inputs[link.operand];
    return node.foldable && side.foldable && (node.dtype == at::kFloat || node.dtype == at::kDouble) &&
        side.dtype == node.dtype && is_affine(link);
  });
}

std::optional<ConvWeights>
folded_weights(const ConvChain& chain, IntArrayRef strides, Pass& pass, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const ConvolutionCall& call = chain.call;
  const NodePtr weight = folded_weight(chain), bias = folded_bias(chain);
  if (convolution.device.is_cuda()) {
    // Without kernels, folding in each pass would cost more than it saves.
    if (!(policy.compiles(convolution.device) || policy.force) ||
        !may_fold_on_gpu(chain, *weight, *bias, policy)) {
      return std::nullopt;
    }
    use_weight_cache(weight, strides, Admit::Borrowed, pass, policy);
    use_weight_cache(bias, 1, Admit::Borrowed, pass, policy);
    return ConvWeights{call.lift(read_node_as(weight, strides, policy)), stored_as(bias, 1, policy)};
  }
  WeightKey key(/*by_contents=*/true);
  if (!key.add(*weight) || !key.add(*bias)) {
    return std::nullopt;
  }
  key.add({call.channels_last, call.plan->prepacks});
  key.add(strides);
  if (call.plan->prepacks) {
    key.add(call.stride);
    key.add(call.dilation);
  }
  const std::optional<CachedWeights> folded =
      find_or_make(key, Admit::Borrowed, weight->bytes(), policy, [&] {
        return fold_on_cpu(chain, *weight, *bias, strides);
      });
  if (!folded || !folded->weight.defined()) {
    return std::nullopt;
  }
  return folded->weight.is_mkldnn() ? ConvWeights{{}, make_buffer(folded->bias), folded}
                                    : ConvWeights{private_operand(folded->weight), make_buffer(folded->bias)};
}

} // namespace eagerlayout
