#include "torch_headers.h"

#include "affine.h"
#include "onednn.h"
#include "replay.h"
#include "route.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Role = Primitive::Role;

// Folded weights may be this many roundings off before they count as having underflowed.
constexpr double kRoundingsAllowed = 2;

bool varies_only_by_channel(const Node& constant, const Node& output) {
  const int64_t channel = 1 - static_cast<int64_t>(output.sizes.size() - constant.sizes.size());
  return constant.numel == 1 || (channel >= 0 && constant.numel == constant.sizes[channel]);
}

// The value from before autocast narrowed it.
at::Tensor evaluate_widely(Node& node) {
  const bool narrowed = node.has_role(Role::Cast) && node.inputs[0]->bytes() > node.bytes() &&
      c10::isFloatingType(node.inputs[0]->dtype);
  return evaluate(narrowed ? *node.inputs[0] : node).to(at::kDouble);
}

// Each channel's scale and shift, found by running the chain on two values.
std::pair<at::Tensor, at::Tensor> scale_and_shift(const Chain& chain) {
  constexpr double kFar = 1 << 20;
  const Node& convolution = *chain.convolution;
  Dims shape(convolution.sizes.size(), 1);
  shape[0] = 2;
  shape[1] = convolution.sizes[1];
  at::Tensor probe = at::zeros(shape, at::dtype(at::kDouble).device(convolution.device));
  probe[1].fill_(kFar);
  for (auto link = chain.links.rbegin(); link != chain.links.rend(); ++link) {
    if (!link->node->has_role(Role::Cast)) {
      c10::SmallVector<at::Tensor, 3> inputs;
      for (const NodePtr& input : link->node->inputs) {
        inputs.push_back(inputs.size() == link->operand ? probe : evaluate(*input).to(at::kDouble));
      }
      probe = call_primitive(*link->node, inputs);
    }
  }
  return {((probe[1] - probe[0]) / kFar).flatten(), probe[0].flatten()};
}

Constant fold(const Chain& chain, IntArrayRef strides) {
  const Node& convolution = *chain.convolution;
  const ConvolutionCall& call = *convolution.call;
  auto [scale, bias] = scale_and_shift(chain);
  if (convolution.inputs.size() > 2) {
    bias = bias + scale * evaluate_widely(*convolution.inputs[2]);
  }
  // As (group, input channel or 1, output channel, the rest).
  const Dims& sizes = convolution.inputs[1]->sizes;
  const int64_t per_group = convolution.sizes[1] / call.groups;
  const at::Tensor exact =
      evaluate_widely(*convolution.inputs[1])
          .reshape({call.groups, call.transposed ? sizes[0] / call.groups : 1, per_group, -1}) *
      scale.reshape({call.groups, 1, per_group, 1});
  const at::Tensor rounded = exact.to(convolution.dtype);
  bias = bias.to(convolution.dtype);
  // Overflow makes the error infinite or NaN, and either fails the test. Channels that all but vanish are let
  // off.
  const double rounding = convolution.dtype == at::kBFloat16 ? 0x1p-8
      : convolution.dtype == at::kHalf                       ? 0x1p-11
                                                             : 0x1p-24;
  const at::Tensor size = exact.abs().sum({1, 3}), error = (rounded - exact).abs().sum({1, 3});
  if (!((error <= kRoundingsAllowed * rounding * (size + rounding * size.mean())).all() &
        bias.isfinite().all())
           .item<bool>()) {
    return {};
  }
  at::Tensor weight =
      call.lift(at::empty_strided(sizes, strides, rounded.options()).copy_(rounded.reshape(sizes)));
  return call.route->prepacks ? prepack(call, weight, bias, convolution.inputs[0]->sizes)
                              : Constant{weight, bias};
}

} // namespace

std::optional<Chain> find_chain(Node& top) {
  Chain chain{&top, {}};
  while (chain.convolution->kind != Kind::Convolution) {
    Node& node = *chain.convolution;
    if (!node.foldable || !c10::isFloatingType(node.dtype)) {
      return std::nullopt;
    }
    const auto side =
        std::find_if(node.inputs.begin(), node.inputs.end(), [](auto& input) { return input->foldable; });
    const size_t operand = side - node.inputs.begin();
    if (side == node.inputs.end() || !has_bit(node.primitive->affine_inputs, operand) ||
        (*side)->owners != 1 || (*side)->sizes != node.sizes) {
      return std::nullopt;
    }
    for (const NodePtr& input : node.inputs) {
      if (input != *side && !varies_only_by_channel(*input, node)) {
        return std::nullopt;
      }
    }
    chain.links.push_back({&node, operand});
    chain.convolution = side->get();
  }
  const auto narrows = [&](const Link& link) {
    return link.node->dtype != top.dtype && c10::elementSize(link.node->dtype) <= c10::elementSize(top.dtype);
  };
  const bool keeps_dtype =
      chain.convolution->dtype == top.dtype && std::none_of(chain.links.begin(), chain.links.end(), narrows);
  return keeps_dtype ? std::optional(chain) : std::nullopt;
}

std::optional<Constant> folded_weights(const Chain& chain, IntArrayRef strides, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const ConvolutionCall& call = *convolution.call;
  ConstantKey key;
  bool constant = key.add(*convolution.inputs[1]);
  key.add(
      {call.channels_last,
       call.transposed,
       call.groups,
       call.route->prepacks,
       static_cast<int64_t>(convolution.inputs.size())});
  key.add(strides);
  if (call.route->prepacks) {
    key.add(call.stride);
    key.add(call.dilation);
  }
  constant &= convolution.inputs.size() < 3 || key.add(*convolution.inputs[2]);
  for (const Link& link : chain.links) {
    key.add({link.node->primitive->id, static_cast<int64_t>(link.operand)});
    for (const Number& scalar : link.node->scalars) {
      key.add({static_cast<int64_t>(scalar.type), scalar.bits()});
    }
    for (size_t i = 0; i < link.node->inputs.size(); ++i) {
      constant &= i == link.operand || key.add(*link.node->inputs[i]);
    }
  }
  const Constant* found = constant ? key.find() : nullptr;
  const int64_t bytes = convolution.inputs[1]->bytes();
  if (!found && !(constant && key.admit(Admit::Borrowed, bytes, policy))) {
    return std::nullopt;
  }
  const Constant weights = found ? *found : fold(chain, strides);
  if (!found) {
    key.insert(weights, weights.weight.defined() ? bytes : 0);
  }
  return weights.weight.defined() ? std::optional(weights) : std::nullopt;
}

} // namespace eagerlayout
