#include "ir/node.h"

#include "base/tensors.h"
#include "device/queue.h"
#include "device/write_hook.h"

namespace eagerlayout {

using Kind = Node::Kind;

// The buffer that may have a `stored_cast`. There is only one, which bounds the memory that such casts keep.
// The pointer does not own the node, and needs the Lock.
static Node* buffer_with_cast = nullptr;

Node::Node(Kind kind, IntArrayRef sizes, ScalarType dtype, c10::Device device)
    : kind(kind),
      dtype(dtype),
      device(device),
      lane(Lane::current(device)),
      sizes(sizes),
      numel(c10::multiply_integers(sizes)) {
  if (is_buffer()) {
    epoch = mark_work(lane).epoch;
    buffer_bytes[device].total += bytes();
    buffer_bytes[device].unowned += bytes();
  }
}

Node::~Node() {
  if (is_buffer()) {
    buffer_bytes[device].total -= bytes();
    buffer_bytes[device].unowned -= bytes();
  }
  if (borrowed) {
    stop_borrowing(*this);
  } else if (storage) {
    Queue::of(device).retire(std::move(storage), lane);
  }
  forget_pending_form();
  if (buffer_with_cast == this) {
    buffer_with_cast = nullptr;
  }
}

void Node::remember_pending_form(NodePtr equal, Node& from) {
  pending_form = std::move(equal);
  source = &from;
  from.derived.push_back(this);
}

void Node::forget_pending_form() {
  if (Node* from = std::exchange(source, nullptr)) {
    from->derived.erase(std::find(from->derived.begin(), from->derived.end(), this));
    pending_form.reset();
  }
}

void Node::add_input(NodePtr input) {
  depth = std::max(depth, input->depth + 1);
  from_hidden |= input->from_hidden && (kind != Kind::Pointwise || input->numel == numel);
  awaits_extern |= input->awaits_extern;
  awaits_write |= input->awaits_write;
  from_rsqrt |= input->from_rsqrt && !input->is_buffer();
  pass = std::max(pass, input->pass);
  waits |= input->waits && input->numel >= numel;
  inputs.push_back(std::move(input));
}

void Node::become_buffer(c10::Storage new_storage, IntArrayRef new_strides, int64_t new_offset) {
  if (!is_buffer()) {
    buffer_bytes[device].total += bytes();
    buffer_bytes[device].unowned += holders == 0 ? bytes() : 0;
  }
  if (kind == Kind::Pointwise && primitive->role == Primitive::Role::Cast && !inputs[0]->is_buffer() &&
      !is_written_later) {
    inputs[0]->stored_cast = NodePtr(this);
  }
  kind = Kind::Buffer;
  storage = std::move(new_storage);
  strides = Dims(new_strides);
  offset = new_offset;
  stored_at = lane.synchronisations;
  epoch = mark_work(lane).epoch;
  static_cast<Hints&>(*this) = {.from_hidden = from_hidden};
  if (stored_cast && (is_written_later || stored_cast->bytes() >= bytes())) {
    stored_cast.reset();
  } else if (stored_cast && buffer_with_cast != this) {
    if (Node* earlier = std::exchange(buffer_with_cast, this)) {
      earlier->stored_cast.reset();
    }
  }
  static_cast<Expression&>(*this) = {};
}

void Node::become(const Node& equal) {
  pass = std::max(pass, equal.pass);
  if (equal.is_buffer()) {
    return become_buffer(equal.storage, equal.strides, equal.offset);
  }
  kind = equal.kind;
  static_cast<Addressing&>(*this) = equal;
  static_cast<Hints&>(*this) = equal;
  static_cast<Expression&>(*this) = equal;
}

void Node::count_holder(int change) {
  const bool was_owned = holders > 0;
  holders += change;
  if (is_buffer() && was_owned != (holders > 0)) {
    buffer_bytes[device].unowned += was_owned ? bytes() : -bytes();
  }
  while (holders == 0 && !derived.empty()) {
    derived.back()->forget_pending_form();
  }
}

NodePtr make_buffer(const at::Tensor& tensor) {
  auto node = make_node(Kind::Buffer, tensor.sizes(), tensor.scalar_type(), tensor.device());
  node->storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  node->strides = Dims(tensor.strides());
  node->offset = tensor.storage_offset();
  return node;
}

NodePtr make_view(NodePtr base, IntArrayRef base_strides, Strided view, int64_t offset) {
  auto node = make_node(Kind::View, view.sizes, base->dtype, base->device);
  node->strides = Dims(view.strides);
  node->base_strides = Dims(base_strides);
  node->offset = offset;
  node->add_input(std::move(base));
  return node;
}

NodePtr make_copy(NodePtr source) {
  const Dims sizes = source->sizes;
  return make_reshape(std::move(source), sizes);
}

NodePtr make_reshape(NodePtr source, IntArrayRef sizes) {
  const Dims base_strides = row_major_strides(source->sizes);
  return make_view(std::move(source), base_strides, {sizes, row_major_strides(sizes)}, 0);
}

NodePtr make_pointwise(
    const Primitive& primitive,
    IntArrayRef sizes,
    c10::ArrayRef<NodePtr> inputs,
    c10::ArrayRef<Number> scalars) {
  if (primitive.role == Primitive::Role::Cast) {
    if (const NodePtr& stored = inputs[0]->stored_cast; stored && stored->dtype == primitive.dtype) {
      return stored;
    }
  }
  auto node = make_node(Kind::Pointwise, sizes, primitive.dtype, inputs[0]->device);
  node->primitive = &primitive;
  node->from_rsqrt = primitive.role == Primitive::Role::Rsqrt;
  node->scalars.assign(scalars.begin(), scalars.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    node->foldable |= inputs[i]->foldable && (primitive.affine_inputs >> i & 1);
    node->add_input(inputs[i]);
  }
  return node;
}

NodePtr make_reduction(
    const Primitive& primitive,
    NodePtr input,
    uint32_t dims,
    bool keep_dims,
    c10::ArrayRef<Number> scalars) {
  Dims sizes;
  for (size_t dim = 0; dim < input->sizes.size(); ++dim) {
    if (!(dims >> dim & 1)) {
      sizes.push_back(input->sizes[dim]);
    } else if (keep_dims) {
      sizes.push_back(1);
    }
  }
  auto node = make_node(Kind::Reduction, sizes, primitive.dtype, input->device);
  node->primitive = &primitive;
  node->dims = dims;
  node->scalars.assign(scalars.begin(), scalars.end());
  node->waits = dims & 1;
  node->add_input(std::move(input));
  node->from_hidden = false;
  return node;
}

NodePtr make_concat(c10::ArrayRef<NodePtr> pieces, int64_t dim) {
  Dims sizes = pieces[0]->sizes;
  for (const NodePtr& piece : pieces.slice(1)) {
    sizes[dim] += piece->sizes[dim];
  }
  auto node = make_node(Kind::Concat, sizes, pieces[0]->dtype, pieces[0]->device);
  node->dims = dim;
  for (const NodePtr& piece : pieces) {
    if (piece->numel != 0) {
      node->add_input(piece);
    }
  }
  return node;
}

NodePtr make_gather(NodePtr table, int64_t dim, NodePtr index) {
  Dims sizes = table->sizes;
  sizes[dim] = index->sizes[dim];
  auto node = make_node(Kind::Gather, sizes, table->dtype, table->device);
  node->dims = dim;
  node->add_input(std::move(table));
  node->add_input(std::move(index));
  return node;
}

NodePtr make_constant(Number value, IntArrayRef sizes, ScalarType dtype, c10::Device device) {
  auto node = make_node(Kind::Constant, sizes, dtype, device);
  node->scalars.push_back(value);
  return node;
}

NodePtr make_extern(std::shared_ptr<const ExternOp> op, IntArrayRef sizes, c10::ArrayRef<NodePtr> inputs) {
  auto node = make_node(Kind::Extern, sizes, inputs[0]->dtype, inputs[0]->device);
  node->extern_op = std::move(op);
  for (const NodePtr& input : inputs) {
    node->add_input(input);
  }
  node->awaits_extern = true;
  node->from_rsqrt = false;
  return node;
}

NodePtr make_twin(const Node& node) {
  auto twin = make_node(node.kind, node.sizes, node.dtype, node.device);
  twin->become(node);
  return twin;
}

NodePtr GraphCopier::copy(Node& node) {
  if (node.is_buffer()) {
    return for_buffer_(node);
  }
  if (auto found = copies_.find(&node); found != copies_.end()) {
    return found->second;
  }
  NodePtr twin = make_twin(node);
  for (Use& input : twin->inputs) {
    if (!(input = copy(*input))) {
      return {};
    }
  }
  return copies_[&node] = twin;
}

std::optional<Location> locate(Node& node) {
  if (node.is_buffer()) {
    return Location{&node, node.strides, node.offset};
  }
  if (node.kind != Kind::View) {
    return std::nullopt;
  }
  const std::optional<Location> base = locate(*node.inputs[0]);
  if (!base) {
    return std::nullopt;
  }
  Location view{base->buffer, node.strides, node.offset};
  if (!relocate(
          node.sizes, view.strides, view.offset, {node.inputs[0]->sizes, node.base_strides}, base->strides)) {
    return std::nullopt;
  }
  view.offset += base->offset;
  return view;
}

BorrowedStorage::BorrowedStorage(const c10::Storage& original) : storage(original.getWeakStorageImpl()) {}

void stop_borrowing(Node& node) {
  BorrowedStorage& borrowed = *std::exchange(node.borrowed, nullptr);
  *std::find(borrowed.readers.rbegin(), borrowed.readers.rend(), &node) = borrowed.readers.back();
  borrowed.readers.pop_back();
  disarm_if_unused(borrowed, node.storage);
  keep_until_unlocked(node.storage);
}

void disarm_if_unused(BorrowedStorage& borrowed, const c10::Storage& storage) {
  if (borrowed.readers.empty() && !borrowed.loan && borrowed.pending_write < 0 &&
      std::exchange(borrowed.armed_memory, nullptr)) {
    disarm(*storage.unsafeGetStorageImpl());
  }
}

int64_t count_tensors(const BorrowedStorage& borrowed, c10::StorageImpl& storage) {
  return owners_of(storage) - std::ssize(borrowed.readers) - static_cast<bool>(borrowed.loan) -
      (borrowed.pending_write >= 0);
}

bool is_abandoned(const Node& node) {
  return count_tensors(*node.borrowed, *node.storage.unsafeGetStorageImpl()) <= 0;
}

} // namespace eagerlayout
