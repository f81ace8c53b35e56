#include "tensor/operands.h"

#include <torch/csrc/autograd/graph_task.h>

#include "base/limits.h"
#include "base/report.h"
#include "base/state.h"
#include "base/tensors.h"
#include "eval/evaluate.h"
#include "eval/writes.h"
#include "ir/write_barrier.h"

namespace eagerlayout {

bool has_geometry(const at::Tensor& tensor, const LazyStorage& lazy) {
  return tensor.storage_offset() == 0 && tensor.sizes().equals(lazy.node->sizes) &&
      same_layout(tensor.sizes(), tensor.strides(), lazy.strides);
}

bool is_representable(const at::Tensor& tensor) {
  if (!is_ordinary(tensor) || tensor.numel() == 0 || static_cast<size_t>(tensor.dim()) > kMaxRank) {
    return false;
  }
  switch (tensor.scalar_type()) {
    case at::kFloat:
    case at::kBFloat16:
    case at::kHalf:
    case at::kDouble:
    case at::kLong:
    case at::kInt:
    case at::kShort:
    case at::kChar:
    case at::kByte:
    case at::kBool:
      break;
    default:
      return false;
  }
  return fits_its_storage(tensor);
}

NodePtr value_of(const at::Tensor& tensor) {
  LazyStorage* lazy = lazy_storage_of(tensor);
  if (!lazy) {
    return borrow(tensor);
  }
  Node& node = *lazy->node;
  if (node.depth >= limits.chain_depth) {
    if (process.reporting) {
      report("flush", "the chain reached its depth limit", node.bytes());
    }
    evaluate(lazy->node, std::nullopt, *lazy->policy);
  }
  if (tensor.numel() < node.numel && !node.inputs.empty() && ++node.slices > limits.fused_slices &&
      !locate(node)) {
    evaluate(lazy->node, std::nullopt, *lazy->policy);
  }
  if (node.is_buffer()) {
    node.from_hidden = is_in_other_layout(node, *lazy);
  }
  if (has_geometry(tensor, *lazy)) {
    return lazy->node;
  }
  return make_view(lazy->node, lazy->strides, {tensor.sizes(), tensor.strides()}, tensor.storage_offset());
}

bool covers_storage(const at::Tensor& tensor, const LazyStorage& lazy) {
  return tensor.numel() == lazy.node->numel && tensor.storage_offset() == 0 &&
      tensor.is_non_overlapping_and_dense();
}

bool is_hidden(const at::Tensor& tensor) {
  const LazyStorage* lazy = lazy_storage_of(tensor);
  if (!lazy) {
    return false;
  }
  const std::optional<Location> location = locate(*lazy->node);
  return location ? !same_layout(lazy->node->sizes, location->strides, lazy->strides)
                  : lazy->node->from_hidden;
}

bool is_pending(const at::Tensor& tensor) {
  const LazyStorage* lazy = lazy_storage_of(tensor);
  return lazy ? !locate(*lazy->node) : has_pending_write(tensor);
}

Operand read_visible(const at::Tensor& tensor) {
  LazyStorage* lazy = lazy_storage_of(tensor);
  if (!lazy) {
    return plain_operand(tensor);
  }
  Location location = store_visibly(*lazy, "the op needs eager's strides");
  location.strides = Dims(tensor.strides());
  location.offset += tensor.storage_offset();
  return operand_at(location, tensor.sizes());
}

Operand write_visible(const at::Tensor& tensor, const Policy& policy) {
  if (LazyStorage* lazy = lazy_storage_of(tensor)) {
    const Dims strides = lazy->strides;
    if (!lazy->is_only_holder_of(*store_visibly(*lazy, "written in place").buffer)) {
      NodePtr copy = make_copy(lazy->node);
      evaluate(copy, strides, policy);
      lazy->bind(std::move(copy), strides);
    }
    // A node's value never changes, so the memory passes to a new one.
    NodePtr next = make_buffer(operand_at(*locate_as(*lazy->node, strides), lazy->node->sizes));
    next->pass = lazy->node->pass;
    lazy->write(std::move(next), strides, policy);
  } else {
    escape_for_queued_write(tensor);
    if (!hook_for_late_write(tensor, borrowed_storage_of(tensor))) {
      return {};
    }
  }
  Operand operand = read_visible(tensor);
  operand.is_written = true;
  return operand;
}

Operand destination_for(const at::Tensor& tensor, const Policy& policy) {
  BorrowedStorage& borrowed = borrowed_storage_of(tensor);
  borrowed.read_hook = nullptr;
  if (policy.has_launch_thread && (tensor.is_cuda() || process.queues_on_cpu)) {
    hook_for_late_write(tensor, borrowed);
  }
  return plain_operand(tensor);
}

bool is_assigned_as_plain(const at::Tensor& tensor) {
  const LazyStorage* lazy = peek_lazy_storage(tensor);
  // A value from before the last backward pass that is updated after it is a parameter, or an optimizer's
  // state. As a plain tensor it is written in place, and many such tensors in one launch.
  return !lazy || !covers_storage(tensor, *lazy) ||
      (lazy->backward_passes < process.backward_passes && torch::autograd::get_current_graph_task_id() < 0 &&
       lazy->policy->compiles(tensor.device()));
}

void prepare_to_assign(const at::Tensor& tensor) {
  if (LazyStorage* lazy = lazy_storage_of(tensor); lazy && is_assigned_as_plain(tensor)) {
    lazy->materialise("written in place");
  }
}

void assign(const at::Tensor& tensor, NodePtr value, const Policy& policy) {
  if (LazyStorage* lazy = lazy_storage_of(tensor)) {
    lazy->write(std::move(value), tensor.strides(), policy);
  } else {
    defer_write(tensor, std::move(value), policy);
  }
}

NodePtr value_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy) {
  LazyStorage* lazy = lazy_storage_of(tensor);
  if (lazy) {
    if (const auto location = locate(*lazy->node); location && location->buffer->borrowed) {
      evaluate(lazy->node, has_geometry(tensor, *lazy) ? std::optional(strides) : std::nullopt, policy);
    }
  }
  if (!lazy || !covers_storage(tensor, *lazy)) {
    return stored_as(value_of(tensor), strides, policy);
  }
  if (!has_geometry(tensor, *lazy)) {
    NodePtr view = value_of(tensor);
    if (locate_as(*view, strides)) {
      return view;
    }
    // Make this view the lazy storage's value, so that no alias computes or converts it again.
    lazy->bind(std::move(view), tensor.strides());
  }
  store_as(*lazy, strides);
  return lazy->node;
}

Operand read_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy) {
  return operand_at(*locate_as(*value_as(tensor, strides, policy), strides), tensor.sizes());
}

Operand read_dense(const at::Tensor& tensor, const Policy& policy) {
  if (LazyStorage* lazy = lazy_storage_of(tensor); lazy && !locate(*lazy->node)) {
    evaluate(lazy->node, std::nullopt, policy);
  }
  const std::optional<Location> location = locate(*value_of(tensor));
  if (location && is_dense(tensor.sizes(), location->strides)) {
    return read_as(tensor, location->strides, policy);
  }
  return read_as(tensor, preserved_strides({tensor.sizes(), tensor.strides()}), policy);
}

bool is_adoptable(const at::Tensor& result) {
  if (!result.defined() || owners_of(*result.unsafeGetTensorImpl()) != 1 || !is_representable(result) ||
      typeid(*result.unsafeGetTensorImpl()) != typeid(c10::TensorImpl)) {
    return false;
  }
  const c10::Storage& storage = result.storage();
  const c10::Allocator* allocator = allocator_of(storage.device_type());
  return storage && owners_of(*storage.unsafeGetStorageImpl()) == 1 && storage.resizable() &&
      storage.allocator() == allocator && storage.data_ptr().get_deleter() == allocator->raw_deleter() &&
      storage.nbytes() == result.nbytes() && result.is_non_overlapping_and_dense() &&
      !result.unsafeGetTensorImpl()->is_wrapped_number() && !result.requires_grad();
}

at::Tensor adopt(Operand result, IntArrayRef strides, Pass pass, const Policy& policy) {
  NodePtr node = make_buffer(std::move(result));
  node->pass = pass;
  return make_lazy(std::move(node), strides, policy);
}

NodePtr weight_of(const at::Tensor& tensor) {
  return lazy_storage_of(tensor) ? value_of(tensor) : borrow_weight(tensor);
}

} // namespace eagerlayout
