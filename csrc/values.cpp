#include "torch_headers.h"

#include "force.h"
#include "policy.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

bool has_geometry(const at::Tensor& tensor, const Cell& cell) {
  return tensor.storage_offset() == 0 && tensor.sizes().equals(cell.node->sizes) &&
      same_layout(tensor.sizes(), tensor.strides(), cell.strides);
}

bool is_in_other_layout(const Node& buffer, const Cell& cell) {
  return !same_layout(buffer.sizes, buffer.strides, cell.strides);
}

std::optional<Location> locate_as(Node& node, IntArrayRef strides) {
  std::optional<Location> location = locate(node);
  if (!location || !same_layout(node.sizes, location->strides, strides)) {
    return std::nullopt;
  }
  location->strides = Dims(strides);
  return location;
}

// The node itself, or a copy if it is a buffer in another layout, which its other users keep.
NodePtr stored_as(const NodePtr& node, IntArrayRef strides, const Policy& policy) {
  if (!locate_as(*node, strides) && !node->is_buffer()) {
    force(node, strides, policy);
  }
  return locate_as(*node, strides) ? node : stored_as(make_copy(node), strides, policy);
}

// An op reads a cell's memory without the Lock and may look at its offset and extent, so it must be just what
// eager would have allocated: not borrowed, and not part of something larger.
std::optional<Location> locate_own(Node& node, IntArrayRef strides) {
  std::optional<Location> location = locate_as(node, strides);
  const bool own = location && location->buffer->is_private() && location->offset == 0 &&
      static_cast<int64_t>(location->buffer->storage.nbytes()) == node.bytes();
  return own ? location : std::nullopt;
}

Location store_as(Cell& cell, IntArrayRef strides) {
  if (!cell.node->is_buffer() && !locate_own(*cell.node, strides)) {
    force(cell.node, strides, *cell.policy);
  }
  if (!locate_own(*cell.node, strides)) {
    NodePtr copy = make_copy(cell.node);
    force(copy, strides, *cell.policy);
    cell.bind(std::move(copy), cell.strides);
  }
  return *locate_as(*cell.node, strides);
}

} // namespace

bool is_ordinary(const at::Tensor& tensor) {
  // Masks, because subtracting key sets does not treat functionality and backend bits alike.
  static const uint64_t incidental =
      (c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset).raw_repr() &
      ~c10::full_backend_mask;
  const uint64_t keys = tensor.key_set().raw_repr() & ~incidental;
  return keys == DispatchKeySet(DispatchKey::CUDA).raw_repr() ||
      keys == DispatchKeySet(DispatchKey::CPU).raw_repr();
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
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  }
  return storage && static_cast<size_t>(last + 1) * tensor.itemsize() <= storage.nbytes();
}

NodePtr value_of(const at::Tensor& tensor) {
  Cell* cell = cell_of(tensor);
  if (!cell) {
    return borrow(tensor);
  }
  Node& node = *cell->node;
  if (node.depth >= limits.chain_depth) {
    if (reporting) {
      report("flush", "the chain reached its depth limit", node.bytes());
    }
    force(cell->node, std::nullopt, *cell->policy);
  }
  if (tensor.numel() < node.numel && !node.inputs.empty() && ++node.slices > limits.fused_slices &&
      !locate(node)) {
    force(cell->node, std::nullopt, *cell->policy);
  }
  if (node.is_buffer()) {
    node.rearranged = is_in_other_layout(node, *cell);
  }
  if (has_geometry(tensor, *cell)) {
    return cell->node;
  }
  return make_view(cell->node, cell->strides, {tensor.sizes(), tensor.strides()}, tensor.storage_offset());
}

bool covers_cell(const at::Tensor& tensor, const Cell& cell) {
  return tensor.numel() == cell.node->numel && tensor.storage_offset() == 0 &&
      tensor.is_non_overlapping_and_dense();
}

bool is_hidden(const at::Tensor& tensor) {
  const Cell* cell = cell_of(tensor);
  if (!cell) {
    return false;
  }
  const std::optional<Location> location = locate(*cell->node);
  return location ? !same_layout(cell->node->sizes, location->strides, cell->strides)
                  : cell->node->rearranged;
}

bool is_pending(const at::Tensor& tensor) {
  const Cell* cell = cell_of(tensor);
  return cell && !locate(*cell->node);
}

std::optional<Location> locate_visibly(Cell& cell) {
  return locate_own(*cell.node, cell.strides);
}

Location store_visibly(Cell& cell, const char* reason) {
  if (auto location = locate_visibly(cell)) {
    return *location;
  }
  // A kernel that computes the value writes it in any layout at no extra cost.
  Node& node = *cell.node;
  const bool copies = (node.is_buffer() && is_in_other_layout(node, cell)) ||
      (node.rearranged &&
       (locate(node) || node.kind == Node::Kind::Convolution || !cell.policy->compiles(node.device)));
  if (copies) {
    ++counters.restores;
    if (reporting) {
      report("restore", reason, node.bytes());
    }
  }
  return store_as(cell, Dims(cell.strides));
}

at::Tensor read_visible(const at::Tensor& tensor, const char* reason) {
  Cell* cell = cell_of(tensor);
  if (!cell) {
    return tensor;
  }
  Location location = store_visibly(*cell, reason);
  location.strides = Dims(tensor.strides());
  location.offset += tensor.storage_offset();
  return tensor_at(location, tensor.sizes());
}

NodePtr value_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy) {
  Cell* cell = cell_of(tensor);
  if (cell) {
    if (const auto location = locate(*cell->node); location && location->buffer->watch) {
      force(cell->node, has_geometry(tensor, *cell) ? std::optional(strides) : std::nullopt, policy);
    }
  }
  if (!cell || !covers_cell(tensor, *cell)) {
    return stored_as(value_of(tensor), strides, policy);
  }
  if (!has_geometry(tensor, *cell)) {
    NodePtr view = value_of(tensor);
    if (locate_as(*view, strides)) {
      return view;
    }
    // Store this view as the cell's value, so that no alias computes or converts it again.
    cell->bind(std::move(view), tensor.strides());
  }
  store_as(*cell, strides);
  return cell->node;
}

at::Tensor read_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy) {
  return tensor_at(*locate_as(*value_as(tensor, strides, policy), strides), tensor.sizes());
}

at::Tensor read_dense(const at::Tensor& tensor, const Policy& policy) {
  if (Cell* cell = cell_of(tensor); cell && !locate(*cell->node)) {
    force(cell->node, std::nullopt, policy);
  }
  const std::optional<Location> location = locate(*value_of(tensor));
  if (location && is_dense(tensor.sizes(), location->strides)) {
    return read_as(tensor, location->strides, policy);
  }
  return read_as(tensor, preserved_strides({tensor.sizes(), tensor.strides()}), policy);
}

at::Tensor read_node_as(const NodePtr& node, IntArrayRef strides, const Policy& policy) {
  return tensor_at(*locate_as(*stored_as(node, strides, policy), strides), node->sizes);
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

at::Tensor adopt(const at::Tensor& result, IntArrayRef strides, Pass pass, const Policy& policy) {
  NodePtr node = make_buffer(result);
  node->pass = pass;
  return make_lazy(std::move(node), strides, policy);
}

} // namespace eagerlayout
