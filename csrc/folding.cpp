#include "torch_headers.h"

#include "affine.h"
#include "convolution.h"
#include "epilogue.h"
#include "folding.h"
#include "generated.h"
#include "onednn.h"
#include "unfolding.h"
#include "values.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Role = Primitive::Role;

// What the backend may do after the bias.
struct Epilogue {
  // A ReLU or a hardtanh.
  const Node* activation = nullptr;
  NodePtr residual;
  // Whether the result is wanted as it is, so that no fused kernel would add the bias for nothing.
  bool is_last = false;
};

NodePtr cached(NodePtr weight, IntArrayRef strides, const Policy& policy) {
  if (weight->is_buffer() && !same_layout(weight->sizes, weight->strides, strides)) {
    weight = make_copy(std::move(weight));
  }
  reuse_constant(weight, strides, Admit::Borrowed, policy);
  return weight;
}

struct Weights {
  at::Tensor weight;
  NodePtr bias;
  std::optional<Constant> folded;
};

// None if the chain does not fold, which is then not tried again.
std::optional<Weights> weights_of(const Chain& chain, IntArrayRef strides, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  if (chain.links.empty()) {
    const at::Tensor weight = read_node_as(cached(convolution.inputs[1], strides, policy), strides, policy);
    return Weights{
        convolution.call->lift(weight),
        convolution.inputs.size() > 2 ? cached(convolution.inputs[2], 1, policy) : NodePtr()};
  }
  if (const std::optional<Constant> folded = folded_weights(chain, strides, policy)) {
    return Weights{folded->weight, make_buffer(folded->bias), folded};
  }
  for (const Link& link : chain.links) {
    link.node->foldable = false;
  }
  return std::nullopt;
}

// Makes `top` the output, plus `bias` if given. That drops the chain's nodes.
void finish(Node& top, const Chain& chain, const at::Tensor& output, NodePtr bias) {
  const std::shared_ptr<const ConvolutionCall> call = chain.convolution->call;
  note_convolution(*call, top.bytes());
  if (!chain.links.empty()) {
    ++counters.folds;
    if (reporting) {
      report("fold", c10::str(chain.links.size(), " ops into ", call->route->label), top.bytes());
    }
  }
  top.become(*convolution_result(*call, output, top.sizes, std::move(bias)));
}

// Makes `top` the result of the chain and the epilogue. False if the chain does not fold, or the backend's
// epilogue will not do.
bool run_chain(Node& top, const Chain& chain, const Epilogue& epilogue, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const std::shared_ptr<const ConvolutionCall> call = convolution.call;
  const auto read = [&](const NodePtr& node) {
    return call->lift(read_node_as(node, call->layout(node->sizes), policy));
  };
  std::optional<Weights> weights = weights_of(chain, layer_of(convolution).weight_strides(), policy);
  if (!weights) {
    return false;
  }
  auto& [weight, bias, folded] = *weights;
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
  finish(top, chain, output, std::move(bias));
  return true;
}

// Follows `node` down to a chain whose convolution is generated, by way of ops that its kernel can take.
std::optional<Chain> find_generated(Node& node, Links& tail) {
  if (std::optional<Chain> chain = find_chain(node)) {
    return chain->convolution->call->generated ? chain : std::nullopt;
  }
  for (size_t operand = 0; operand < node.inputs.size() && extends_tail(node, tail); ++operand) {
    if (const NodePtr& input = node.inputs[operand]; input->awaits_convolution && input->owners == 1) {
      tail.push_back({&node, operand});
      if (std::optional<Chain> chain = find_generated(*input, tail)) {
        return chain;
      }
      tail.pop_back();
    }
  }
  return std::nullopt;
}

bool run_generated(Node& top, const Policy& policy) {
  Links tail;
  const std::optional<Chain> chain = find_generated(top, tail);
  const Kernel* kernel = chain ? generated_kernel(*chain, tail, policy) : nullptr;
  if (!kernel) {
    return false;
  }
  const Node& convolution = *chain->convolution;
  const std::optional<Weights> weights = weights_of(*chain, layer_of(convolution).weight_strides(), policy);
  if (!weights) {
    return false;
  }
  const at::Tensor output =
      launch_generated(*kernel, convolution, weights->weight, weights->bias, tail, policy);
  if (output.defined()) {
    finish(top, *chain, output, {});
  }
  return output.defined();
}

// For activation(chain) and relu(chain + residual).
bool run_with_epilogue(Node& activation, const Policy& policy) {
  const bool is_relu = activation.has_role(Role::Relu);
  const auto attempt = [&](const NodePtr& top, const NodePtr& residual) {
    if (!top->foldable || top->owners != 1 || top->sizes != activation.sizes ||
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
  if (!sum.has_role(Role::Sum) || activation.inputs[0]->owners != 1 ||
      sum.inputs[0]->sizes != sum.inputs[1]->sizes || sum.inputs[0]->dtype != sum.inputs[1]->dtype) {
    return false;
  }
  return attempt(sum.inputs[0], sum.inputs[1]) || attempt(sum.inputs[1], sum.inputs[0]);
}

void run_below(Node& node, bool is_root, const Policy& policy) {
  if (!node.awaits_convolution || run_generated(node, policy)) {
    return;
  }
  if (node.has_role(Role::Relu) || node.has_role(Role::Hardtanh)) {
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
