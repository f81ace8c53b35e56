#include "torch_headers.h"

#include "constants.h"
#include "convolution.h"
#include "epilogue.h"
#include "folding.h"
#include "onednn.h"
#include "replay.h"
#include "unfolding.h"
#include "values.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Role = Primitive::Role;

// Folded weights may be this many roundings off before they count as having underflowed.
constexpr double kRoundingsAllowed = 2;

// A convolution, and the ops after it that scale and shift each channel.
struct Chain {
  struct Link {
    Node* node;
    // Which of the node's inputs is the convolution's side.
    size_t operand;
  };
  Node* convolution;
  // Last op first.
  c10::SmallVector<Link, 4> links;
};

// What the backend may do after the bias.
struct Epilogue {
  // A ReLU or a hardtanh.
  const Node* activation = nullptr;
  NodePtr residual;
  // Whether the result is wanted as it is, so that no fused kernel would add the bias for nothing.
  bool is_last = false;
};

bool has_role(const Node& node, Role role) {
  return node.kind == Kind::Pointwise && node.primitive->role == role;
}

bool varies_only_by_channel(const Node& constant, const Node& output) {
  const int64_t channel = 1 - static_cast<int64_t>(output.sizes.size() - constant.sizes.size());
  return constant.numel == 1 || (channel >= 0 && constant.numel == constant.sizes[channel]);
}

// Everything between `top` and the convolution must have no other reader, or it would run twice.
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
        side->use_count() != 1 || (*side)->sizes != node.sizes) {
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
  const auto narrows = [&](const Chain::Link& link) {
    return link.node->dtype != top.dtype && c10::elementSize(link.node->dtype) <= c10::elementSize(top.dtype);
  };
  const bool keeps_dtype =
      chain.convolution->dtype == top.dtype && std::none_of(chain.links.begin(), chain.links.end(), narrows);
  return keeps_dtype ? std::optional(chain) : std::nullopt;
}

// The value from before autocast narrowed it.
at::Tensor evaluate_widely(Node& node) {
  const bool narrowed = has_role(node, Role::Cast) && node.inputs[0]->bytes() > node.bytes() &&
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
    if (!has_role(*link->node, Role::Cast)) {
      c10::SmallVector<at::Tensor, 3> inputs;
      for (const NodePtr& input : link->node->inputs) {
        inputs.push_back(inputs.size() == link->operand ? probe : evaluate(*input).to(at::kDouble));
      }
      probe = call_primitive(*link->node, inputs);
    }
  }
  return {((probe[1] - probe[0]) / kFar).flatten(), probe[0].flatten()};
}

Constant fold(const Chain& chain) {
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
  at::Tensor weight = call.lift(
      at::empty_strided(sizes, call.layout(sizes), rounded.options()).copy_(rounded.reshape(sizes)));
  return call.route->prepacks ? prepack(call, weight, bias, convolution.inputs[0]->sizes)
                              : Constant{weight, bias};
}

std::optional<Constant> folded_weights(const Chain& chain, const Policy& policy) {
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
  if (call.route->prepacks) {
    key.add(call.stride);
    key.add(call.dilation);
  }
  constant &= convolution.inputs.size() < 3 || key.add(*convolution.inputs[2]);
  for (const Chain::Link& link : chain.links) {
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
  const Constant weights = found ? *found : fold(chain);
  if (!found) {
    key.insert(weights, weights.weight.defined() ? bytes : 0);
  }
  return weights.weight.defined() ? std::optional(weights) : std::nullopt;
}

NodePtr cached(NodePtr weight, IntArrayRef strides, const Policy& policy) {
  if (weight->is_buffer() && !same_layout(weight->sizes, weight->strides, strides)) {
    weight = make_copy(std::move(weight));
  }
  reuse_constant(weight, strides, Admit::Borrowed, policy);
  return weight;
}

// Makes `top` the result of the chain and the epilogue. False if the chain does not fold, or the backend's
// epilogue will not do.
bool run_chain(Node& top, const Chain& chain, const Epilogue& epilogue, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const std::shared_ptr<const ConvolutionCall> call = convolution.call;
  const auto read = [&](const NodePtr& node) {
    return call->lift(read_node_as(node, call->layout(node->sizes), policy));
  };
  at::Tensor weight;
  NodePtr bias;
  std::optional<Constant> folded;
  if (chain.links.empty()) {
    weight = read(cached(convolution.inputs[1], call->layout(convolution.inputs[1]->sizes), policy));
    bias = convolution.inputs.size() > 2 ? cached(convolution.inputs[2], 1, policy) : NodePtr();
  } else if ((folded = folded_weights(chain, policy))) {
    weight = folded->weight;
    bias = make_buffer(folded->bias);
  } else {
    for (const Chain::Link& link : chain.links) {
      link.node->foldable = false;
    }
    return false;
  }
  std::optional<Unfolded> unfolded;
  if (call->route->unfolds) {
    unfolded.emplace(*call, convolution.inputs[0], make_buffer(weight));
    weight = read(unfolded->weight);
  }
  const ConvolutionCall& lowered = unfolded ? unfolded->call : *call;
  const at::Tensor input = read(unfolded ? unfolded->input : convolution.inputs[0]);
  const at::Tensor residual = epilogue.residual ? read(epilogue.residual) : at::Tensor();
  const bool backend_adds =
      bias && (epilogue.activation || !call->route->add_bias || (epilogue.is_last && call->is_matmul()));
  const at::Tensor backend_bias =
      backend_adds ? read_node_as(std::exchange(bias, {}), 1, policy) : at::Tensor();
  at::Tensor output;
  double magnitude = std::numeric_limits<double>::infinity();
  if (weight.is_mkldnn()) {
    const double input_magnitude = convolution.inputs[0]->magnitude;
    std::tie(output, magnitude) =
        convolve_prepacked(*call, input, input_magnitude, *folded, backend_bias, epilogue.activation);
  } else if (epilogue.activation) {
    output = convolve_with_relu(lowered, input, weight, backend_bias, residual);
  } else {
    output = convolve(lowered, input, weight, backend_bias);
  }
  if (!output.defined()) {
    return false;
  }
  if (!bias) {
    top.magnitude = magnitude;
  }
  note_convolution(*call, top.bytes());
  if (!chain.links.empty()) {
    ++counters.folds;
    if (reporting) {
      report("fold", c10::str(chain.links.size(), " ops into ", call->route->label), top.bytes());
    }
  }
  top.become(*convolution_result(*call, output, top.sizes, std::move(bias)));
  return true;
}

// For activation(chain) and relu(chain + residual).
bool run_with_epilogue(Node& activation, const Policy& policy) {
  const bool is_relu = has_role(activation, Role::Relu);
  const auto attempt = [&](const NodePtr& top, const NodePtr& residual) {
    if (!top->foldable || top.use_count() != 1 || top->sizes != activation.sizes ||
        top->dtype != activation.dtype) {
      return false;
    }
    const std::optional<Chain> chain = find_chain(*top);
    if (!chain) {
      return false;
    }
    const ConvolutionCall& call = *chain->convolution->call;
    // cuDNN's fused calls read the global switches, and would add a bias of zeros to a convolution that has
    // none.
    const bool by_cudnn = is_relu && (residual ? call.route->fuses_residual : call.route->fuses_relu) &&
        (!chain->links.empty() || chain->convolution->inputs.size() > 2) &&
        call.flags == ConvolutionFlags::now();
    const bool by_onednn = call.route->prepacks && !residual && !chain->links.empty();
    return (by_cudnn || by_onednn) && run_chain(activation, *chain, {&activation, residual}, policy);
  };
  if (attempt(activation.inputs[0], {})) {
    return true;
  }
  Node& sum = *activation.inputs[0];
  if (!has_role(sum, Role::Sum) || activation.inputs[0].use_count() != 1 ||
      sum.inputs[0]->sizes != sum.inputs[1]->sizes || sum.inputs[0]->dtype != sum.inputs[1]->dtype) {
    return false;
  }
  return attempt(sum.inputs[0], sum.inputs[1]) || attempt(sum.inputs[1], sum.inputs[0]);
}

void run_below(Node& node, bool is_root, const Policy& policy) {
  if (!node.awaits_convolution) {
    return;
  }
  if (has_role(node, Role::Relu) || has_role(node, Role::Hardtanh)) {
    run_with_epilogue(node, policy);
  } else if (const std::optional<Chain> chain = find_chain(node)) {
    run_chain(node, *chain, {.is_last = is_root}, policy);
  }
  // Running one input may store another, but never this node, which lies above them all.
  for (const NodePtr& input : node.inputs) {
    run_below(*input, false, policy);
  }
  node.awaits_convolution = node.foldable = false;
}

bool finds_held_convolution(const Node& node, int levels) {
  return node.kind == Kind::Pointwise && std::ranges::any_of(node.inputs, [&](const NodePtr& input) {
           if (input->kind == Kind::Convolution) {
             return node.foldable && input->cells > 0 && !input->inputs[0]->awaits_convolution;
           }
           return levels > 0 && input->awaits_convolution && finds_held_convolution(*input, levels - 1);
         });
}

} // namespace

bool may_fold_later(const Node& node) {
  // From an activation, through a batch norm and its casts.
  constexpr int kLevelsSearched = 4;
  return node.awaits_convolution && finds_held_convolution(node, kLevelsSearched);
}

void run_convolutions(Node& node, const Policy& policy) {
  run_below(node, true, policy);
}

} // namespace eagerlayout
