// What the shortcuts through the dispatcher and autograd share: the tests for when one may be taken, and
// views that are made without dispatching.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "base/policy.h"
#include "base/strides.h"

namespace eagerlayout {

using MaybeTensor = std::optional<at::Tensor>;

template <class Op, class... Ops>
constexpr bool kIsOneOf = (std::is_same_v<Op, Ops> || ...);

// Whether no functorch transform, tracer or autocast has yet to see the call.
bool autograd_is_next(c10::DispatchKeySet keys);

// Whether autograd, backward or forward, would record an op that reads it.
bool is_differentiated(const at::Tensor& tensor);

// Has Python look for kernels that the program has registered, if there may be new ones.
void check_kernels();

// Our policy, if a shortcut may leave ops out: our mode is alone and on, it skips no op, and the program has
// no kernel that a shortcut would miss (see eagerlayout/ops/replaced.py).
const Policy* shortcut_policy();

// Whether the program has asked torch to show it each new autograd node.
bool has_node_creation_hooks();

// Whether autograd's graph may have other nodes than eager's. Gradients may then be summed in another order.
bool may_merge_nodes(const Policy& policy);

// Whether the node, which may be null, stands for a missing derivative. The engine runs such a node as soon
// as it is ready, so merging the nodes above it would change which leaves have gradients when it raises.
bool only_raises(const torch::autograd::Node* node);

// A view that shares its base's version counter, and that autograd otherwise does not know of.
at::Tensor untracked_view(const at::Tensor& base, Strided geometry);

// A new autograd node, in the kind of pointer that this version of torch uses.
template <class T>
auto make_autograd_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>();
  } else {
    return std::shared_ptr<T>(new T(), [](auto* node) { deleteNode(node); });
  }
}

} // namespace eagerlayout
