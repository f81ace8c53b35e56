#include "torch_headers.h"

#include "affine.h"
#include "convolution.h"
#include "epilogue.h"
#include "folding.h"
#include "generated.h"
#include "onednn.h"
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

struct Weights {
  at::Tensor weight;
  NodePtr bias;
  std::optional<Constant> folded;
};

// None if the chain does not fold, which is then not tried again. The convolution's input must have run, so
// that its pass is known.
std::optional<Weights> weights_of(const Chain& chain, const Policy& policy) {
  Node& convolution = *chain.convolution;
  const Dims strides = layer_of(convolution).weight_strides();
  Pass& pass = convolution.pass = std::max(convolution.pass, convolution.inputs[0]->pass);
  if (chain.links.empty()) {
    const NodePtr weight = cached_weight(convolution.inputs[1], strides, pass, policy);
    return Weights{
        convolution.call->lift(read_node_as(weight, strides, policy)),
        convolution.inputs.size() > 2 ? cached_weight(convolution.inputs[2], 1, pass, policy) : NodePtr()};
  }
  if (const std::optional<Constant> folded = folded_weights(chain, strides, pass, policy)) {
    return Weights{folded->weight, make_buffer(folded->bias), folded};
  }
  for (const Link& link : chain.links) {
    link.node->foldable = false;
  }
  return std::nullopt;
}

// Makes `top` the output, plus `bias` if given. That drops the nodes in between, of which `folded` scale and
// shift each channel.
void finish(Node& top, const Node& convolution, size_t folded, const at::Tensor& output, NodePtr bias) {
  const std::shared_ptr<const ConvolutionCall> call = convolution.call;
  note_convolution(*call, top.bytes());
  if (folded > 0) {
    ++counters.folds;
    if (reporting) {
      report("fold", c10::str(folded, " ops into ", call->route->label), top.bytes());
    }
  }
  top.pass = std::max(top.pass, convolution.pass);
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
  const at::Tensor input = read(convolution.inputs[0]);
  std::optional<Weights> weights = weights_of(chain, policy);
  if (!weights) {
    return false;
  }
  const at::Tensor residual = epilogue.residual ? read(epilogue.residual) : at::Tensor();
  const bool backend_adds = weights->bias &&
      (epilogue.activation || !call->route->add_bias || (epilogue.is_last && call->is_matmul()));
  const at::Tensor bias =
      backend_adds ? read_node_as(std::exchange(weights->bias, {}), 1, policy) : at::Tensor();
  const at::Tensor& weight = weights->weight;
  const double input_magnitude = convolution.inputs[0]->magnitude;
  at::Tensor output;
  double magnitude = std::numeric_limits<double>::infinity();
  run_paused(top.device, input.nbytes() + convolution.inputs[1]->bytes() + top.bytes(), [&] {
    if (weight.is_mkldnn()) {
      std::tie(output, magnitude) =
          convolve_prepacked(*call, input, input_magnitude, *weights->folded, bias, epilogue.activation);
    } else if (epilogue.activation) {
      output = convolve_with_relu(*call, input, weight, bias, residual);
    } else {
      output = convolve(*call, input, weight, bias);
    }
  });
  if (!output.defined()) {
    return false;
  }
  if (!weights->bias) {
    top.magnitude = magnitude;
  }
  finish(top, convolution, chain.links.size(), output, std::move(weights->bias));
  return true;
}

// Follows `node` down to a convolution that is generated, by way of ops that its kernel can take.
Node* find_generated(Node& node, Links& tail) {
  if (node.kind == Kind::Convolution) {
    return node.call->generated ? &node : nullptr;
  }
  for (size_t operand = 0; operand < node.inputs.size(); ++operand) {
    if (const NodePtr& input = node.inputs[operand];
        input->awaits_convolution && input->owners == 1 && extends_tail({&node, operand}, tail)) {
      tail.push_back({&node, operand});
      if (Node* convolution = find_generated(*input, tail)) {
        return convolution;
      }
      tail.pop_back();
    }
  }
  return nullptr;
}

bool run_generated(Node& top, const Policy& policy) {
  Links tail;
  Node* convolution = find_generated(top, tail);
  const Kernel* kernel =
      convolution && convolution->dtype == top.dtype ? generated_kernel(*convolution, tail, policy) : nullptr;
  if (!kernel) {
    return false;
  }
  const NodePtr& image = convolution->inputs[0];
  const at::Tensor input = read_node_as(image, channels_last_strides(image->sizes), policy);
  const Weights weights = *weights_of({convolution, {}}, policy);
  const at::Tensor output =
      launch_generated(*kernel, *convolution, input, weights.weight, weights.bias, tail, policy);
  if (output.defined()) {
    finish(top, *convolution, count_affine(tail), output, {});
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
    node.pass = std::max(node.pass, input->pass);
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
