#include "dispatch/casts.h"

#include <torch/csrc/autograd/generated/Functions.h>

#include "base/tensors.h"
#include "dispatch/backward_thread.h"
#include "dispatch/shortcuts.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

// Whether the node only converts its gradient, to a dtype that the engine would give it anyway.
bool only_converts(autograd::Node& node) {
  if (typeid(node) != typeid(autograd::generated::ToCopyBackward0) || has_hooks(node) ||
      !node.retains_grad_hooks().empty() || !node.next_edge(0).is_valid()) {
    return false;
  }
  const autograd::Edge& edge = node.next_edge(0);
  const autograd::InputMetadata &cast = node.input_metadata(0),
                                &source = edge.function->input_metadata(edge.input_nr);
  const ScalarType dtype = source.dtype().toScalarType();
  return c10::isFloatingType(dtype) && source.grad_dtype() == dtype && source.device() == cast.device() &&
      source.layout() == at::kStrided && !source.is_tensor_subclass() && !source.is_nested_tensor();
}

} // namespace

void absorb_casts(const at::Tensor& result, uint64_t first) {
  const uint64_t end = at::sequence_number::peek(), thread = at::RecordFunction::currentThreadId();
  const bool may_have_cast = end > first + 1 && result.requires_grad() && is_ordinary(result);
  const Policy* policy = may_have_cast ? shortcut_policy() : nullptr;
  if (!policy || !may_merge_nodes(*policy)) {
    return;
  }
  const auto is_new = [&](const autograd::Node* node) {
    return node && node->sequence_nr() >= first && node->sequence_nr() < end && node->thread_id() == thread;
  };
  // `grad_fn()` may rebuild a view's node, or raise.
  autograd::Node* node = autograd::impl::get_autograd_meta(result)->grad_fn_.get();
  if (is_new(node) && result.is_view()) {
    node = node->next_edge(0).function.get();
  }
  // Whether an argument, or the tensor that it was cast from, comes from an op without a derivative.
  const auto leads_to_error = [&](const autograd::Edge& edge) {
    const autograd::Node* next = edge.function.get();
    return only_raises(is_new(next) && next->num_outputs() > 0 ? next->next_edge(0).function.get() : next);
  };
  if (!is_new(node) || !is_built_in(*node) || std::ranges::any_of(node->next_edges(), leads_to_error)) {
    return;
  }
  for (autograd::Edge& edge : node->next_edges()) {
    if (is_new(edge.function.get()) && only_converts(*edge.function)) {
      // If the cast's node does run, it runs before this one, so that the gradients are added in eager's
      // order, which decides the strides of their sum.
      edge.function->set_sequence_nr(at::sequence_number::get_and_increment());
      edge = autograd::Edge(edge.function->next_edge(0));
    }
  }
}

} // namespace eagerlayout
