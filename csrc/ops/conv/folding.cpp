#include "ops/conv/folding.h"

#include "base/state.h"
#include "device/kernel.h"
#include "device/queue.h"
#include "eval/cached_weights.h"
#include "eval/evaluate.h"
#include "ops/conv/affine.h"
#include "ops/conv/cudnn_epilogue.h"
#include "ops/conv/library.h"
#include "ops/conv/onednn.h"
#include "ops/conv/triton_epilogue.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Role = Primitive::Role;

// What the library's kernel is asked to do after the bias.
struct LibraryEpilogue {
  // For cuDNN, only a ReLU.
  const Node* activation = nullptr;
  NodePtr residual = {};
  // Whether no fused kernel follows, which could have added the bias for free.
  bool is_last = false;
};

// The weight and bias with the chain folded in. Empty if the chain does not fold, which is then not tried
// again. The convolution's input must have been computed, so that its forward pass is known.
std::optional<ConvWeights> weights_of(const ConvChain& chain, const Policy& policy) {
  Node& convolution = *chain.convolution;
  const Dims strides = triton_conv_of(chain).weight_strides();
  Pass& pass = convolution.pass = std::max(convolution.pass, convolution.inputs[0]->pass);
  if (chain.links.empty()) {
    const NodePtr weight = cached_weight(convolution.inputs[1], strides, pass, policy);
    return ConvWeights{
        chain.call.lift(read_node_as(weight, strides, policy)),
        convolution.inputs.size() > 2 ? cached_weight(convolution.inputs[2], 1, pass, policy) : NodePtr()};
  }
  if (std::optional<ConvWeights> folded = folded_weights(chain, strides, pass, policy)) {
    return folded;
  }
  for (const Link& link : chain.links) {
    link.node->foldable = false;
  }
  return std::nullopt;
}

// Makes `top` hold `output`, plus `bias` if given, which drops the chain's nodes. `folded` is how many
// per-channel ops were absorbed, for stats() and reports.
void finish(Node& top, const ConvChain& chain, size_t folded, Operand output, NodePtr bias) {
  const ConvolutionCall& call = chain.call;
  note_convolution(call, top.bytes());
  if (folded > 0) {
    ++counters.folds;
    if (process.reporting) {
      report("fold", c10::str(folded, " ops into ", call.plan->label), top.bytes());
    }
  }
  top.pass = std::max(top.pass, chain.convolution->pass);
  top.become(*convolution_result(call, std::move(output), top.sizes, std::move(bias)));
}

// Computes `top` with one library call, from the folded chain and the epilogue. Returns false if the chain
// does not fold, or the library's epilogue is not safe to use.
bool run_chain(Node& top, const ConvChain& chain, const LibraryEpilogue& epilogue, const Policy& policy) {
  const Node& convolution = *chain.convolution;
  const ConvolutionCall& call = chain.call;
  const auto read = [&](const NodePtr& node) {
    return call.lift(read_node_as(node, call.layout(node->sizes), policy));
  };
  const Operand input = read(convolution.inputs[0]);
  std::optional<ConvWeights> weights = weights_of(chain, policy);
  if (!weights) {
    return false;
  }
  const Operand residual = epilogue.residual ? read(epilogue.residual) : Operand();
  const bool backend_adds = weights->bias &&
      (epilogue.activation || !call.plan->add_bias || (epilogue.is_last && call.is_matmul()));
  const Operand operands[] = {
      input,
      weights->weight,
      backend_adds ? read_node_as(std::exchange(weights->bias, {}), 1, policy) : Operand(),
      residual};

  const ProfiledRange range("eagerlayout::deferred_convolution");
  Operand output;
  double magnitude = std::numeric_limits<double>::infinity();
  const int64_t bytes = input.bytes() + convolution.inputs[1]->bytes() + top.bytes();
  if (weights->prepacked || (epilogue.activation && call.plan->prepacks)) {
    const auto tensors = to_tensors(operands);
    const double input_magnitude = convolution.inputs[0]->magnitude;
    const auto convolve = [&] {
      return convolve_with_onednn(
          call,
          tensors,
          input_magnitude,
          weights->prepacked ? &*weights->prepacked : nullptr,
          epilogue.activation);
    };
    const auto [result, bound] = Queue::of(top.device).issue(LibraryCall{convolve, bytes});
    output = private_operand(result);
    magnitude = bound;
  } else if (epilogue.activation) {
    output = convolve_with_relu(call, operands, policy);
  } else {
    output = std::move(call_library(convolution_call(call, operands), top.device, policy, bytes)[0].buffer);
  }
  if (!output) {
    return false;
  }
  if (!weights->bias) {
    top.magnitude = magnitude;
  }
  finish(top, chain, chain.links.size(), std::move(output), std::move(weights->bias));
  return true;
}

bool run_generated(const ConvChain& chain, const Policy& policy) {
  const Kernel* kernel = generated_kernel(chain, policy);
  if (!kernel) {
    return false;
  }
  const NodePtr& image = chain.convolution->inputs[0];
  const Operand input = read_node_as(image, channels_last_strides(image->sizes), policy);
  const ConvWeights weights = *weights_of({chain.convolution, chain.call, {}}, policy);
  const Operand output = launch_generated(*kernel, chain, input, weights.weight, weights.bias, policy);
  if (output) {
    finish(chain.top(), chain, count_affine(chain.links), output, {});
  }
  return static_cast<bool>(output);
}

// The other operand, if the link adds two tensors of one shape and dtype.
NodePtr residual_of(const Link& link) {
  const Node& sum = *link.node;
  const bool adds_equals = sum.has_role(Role::Sum) && sum.inputs[0]->sizes == sum.inputs[1]->sizes &&
      sum.inputs[0]->dtype == sum.inputs[1]->dtype;
  return adds_equals ? NodePtr(sum.inputs[1 - link.operand]) : NodePtr();
}

// For activation(affine(conv)) and relu(affine(conv) + residual).
bool run_with_activation(const ConvChain& whole, const Policy& policy) {
  Node& activation = whole.top();
  const ConvolutionCall& call = whole.call;
  ConvChain affine{whole.convolution, call, whole.links.slice(1)};
  const NodePtr residual = can_fold(affine.links) ? NodePtr() : residual_of(affine.links[0]);
  if (residual) {
    affine.links = affine.links.slice(1);
  }
  if (!can_fold(affine.links) || !affine.top().foldable || affine.top().dtype != activation.dtype) {
    return false;
  }
  // cuDNN's fused calls read the global flags, which must not have changed since the program's call. They
  // would also add a bias of zeros to a convolution that has none.
  const bool by_cudnn = activation.has_role(Role::Relu) && call.plan->has_cudnn_epilogue &&
      (!affine.links.empty() || affine.convolution->inputs.size() > 2) &&
      call.flags == ConvolutionFlags::now();
  // Only folded weights come with the bounds that can prove a result finite.
  const bool by_onednn =
      call.plan->prepacks && !residual && (!affine.links.empty() || !needs_finite_input(activation));
  return (by_cudnn || by_onednn) && run_chain(activation, affine, {&activation, residual}, policy);
}

bool finds_held_convolution(const Node& node, int levels) {
  return node.kind == Kind::Pointwise && std::ranges::any_of(node.inputs, [&](const NodePtr& input) {
           if (input->kind == Kind::Extern) {
             return node.foldable && input->holders > 0 && !input->inputs[0]->awaits_extern;
           }
           return levels > 0 && input->awaits_extern && finds_held_convolution(*input, levels - 1);
         });
}

} // namespace

bool DeferredConvolution::run(Node& self, Links links, bool is_root, const Policy& policy) const {
  const ConvChain chain{&self, *call_, links};
  if (run_generated(chain, policy)) {
    return true;
  }
  if (is_onednn_activation(chain.top())) {
    return run_with_activation(chain, policy);
  }
  return can_fold(links) && run_chain(chain.top(), chain, {.is_last = is_root}, policy);
}

bool may_fold_later(const Node& node) {
  // The graph depth from an activation, through a batch norm and its casts.
  constexpr int kLevelsSearched = 4;
  return node.awaits_extern && finds_held_convolution(node, kLevelsSearched);
}

} // namespace eagerlayout
