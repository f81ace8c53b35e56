#include "eval/aten_fallback.h"

#include "base/tensors.h"
#include "device/profiler.h"
#include "device/queue.h"
#include "ir/operand.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Source = Primitive::Argument::Source;

torch::jit::Stack arguments_of(const Node& node, c10::ArrayRef<at::Tensor> inputs) {
  torch::jit::Stack stack;
  stack.reserve(node.primitive->arguments.size());
  for (const Primitive::Argument& argument : node.primitive->arguments) {
    switch (argument.source) {
      case Source::Input:
        stack.emplace_back(inputs[argument.index]);
        break;
      case Source::Scalar:
        stack.emplace_back(node.scalars[argument.index].scalar());
        break;
      case Source::Float:
        stack.emplace_back(node.scalars[argument.index].real);
        break;
      case Source::WrappedNumber:
        stack.emplace_back(at::native::wrapped_scalar_tensor(node.scalars[argument.index].scalar()));
        break;
      case Source::HostTensor:
        stack.emplace_back(
            at::scalar_tensor(node.scalars[argument.index].scalar(), at::dtype(argument.dtype)));
        break;
      case Source::Fixed:
        stack.push_back(argument.value);
        break;
    }
  }
  return stack;
}

bool is_same_option(const c10::IValue& a, const c10::IValue& b) {
  return a.isScalar() && b.isScalar() ? a.toScalar().toDouble() == b.toScalar().toDouble() : a == b;
}

// Stands in for `var_mean` with no correction, whose CPU kernel is not vectorised and takes five times as
// long. The mean of the residuals corrects the first mean's rounding, so that constant data keeps its exact
// value. Returns false, with the stack unchanged, if a sum overflows or the data is not finite.
bool find_moments_by_sums(torch::jit::Stack& stack) {
  const at::Tensor& input = stack[0].toTensor();
  const std::vector<int64_t> dims = stack[1].toIntVector();
  const at::Tensor estimate = input.mean(dims, /*keepdim=*/true);
  const at::Tensor centred = input - estimate;
  const at::Tensor error = centred.mean(dims, /*keepdim=*/true);
  centred.sub_(error);
  const bool keeps_dims = stack[3].toBool();
  const at::Tensor variance = centred.mul_(centred).mean(dims, keeps_dims);
  if (!variance.isfinite().all().item<bool>()) {
    return false;
  }
  stack = {variance, keeps_dims ? estimate + error : (estimate + error).squeeze(dims)};
  return true;
}

at::Tensor copy_as(const at::Tensor& source, IntArrayRef strides) {
  at::Tensor copy = at::empty_strided(source.sizes(), strides, source.options());
  Queue::of(source.device())
      .issue(LibraryCall{[&] { copy.copy_(source); }, static_cast<int64_t>(source.nbytes())});
  return copy;
}

// Our views may have any stride in a size-1 dimension. A kernel for contiguous tensors may trust that stride:
// oneDNN's GELU then corrupts the heap.
void regularise_strides(at::Tensor& tensor) {
  if (has_odd_contiguous_strides(tensor)) {
    tensor = restride(tensor, tensor.sizes(), row_major_strides(tensor.sizes()));
  }
}

bool can_overwrite(const Node& node, size_t position) {
  const Node& input = *node.inputs[position];
  // The storage's second reference is the tensor that is about to be passed to the op.
  return node.inputs[position]->owners == 1 && input.is_private() && input.storage.use_count() == 2 &&
      input.dtype == node.dtype && input.sizes == node.sizes && is_dense(input.sizes, input.strides);
}

} // namespace

at::Tensor AtenFallback::read(Node& node) {
  if (node.kind == Kind::View || node.kind == Kind::Constant) {
    return compute(node);
  }
  store(node, std::nullopt);
  return tensor_at(*locate(node), node.sizes);
}

at::Tensor AtenFallback::read_view(const Node& view) {
  at::Tensor base = read(*view.inputs[0]);
  Dims strides = view.strides;
  int64_t offset = view.offset;
  if (!relocate(view.sizes, strides, offset, {base.sizes(), view.base_strides}, base.strides())) {
    base = copy_as(base, view.base_strides);
  }
  return make_tensor(base.storage(), view.dtype, {view.sizes, strides}, base.storage_offset() + offset);
}

at::Tensor AtenFallback::call(
    const c10::OperatorHandle& op,
    const Node& node,
    c10::ArrayRef<at::Tensor> inputs,
    const at::Tensor& out) {
  torch::jit::Stack stack = arguments_of(node, inputs);
  if (out.defined()) {
    stack.emplace_back(out);
  }
  const auto issue = [&] {
    const Queue& queue = Queue::of(node.device);
    const int64_t bytes = std::max<int64_t>(node.bytes(), inputs[0].nbytes());
    if (node.primitive->role == Primitive::Role::Moment && node.device.is_cpu()) {
      const ProfiledAs row("moments");
      if (queue.issue(LibraryCall{[&] { return find_moments_by_sums(stack); }, bytes})) {
        return;
      }
    }
    const ProfiledAs row(node.primitive->op.operator_name().name);
    queue.issue(LibraryCall{[&] { op.callBoxed(stack); }, bytes});
  };
  const int result = node.primitive->result;
  if (node.kind != Kind::Reduction || op.schema().returns().size() == 1) {
    issue();
    return std::move(stack[result]).toTensor();
  }
  torch::jit::Stack options(stack.begin() + 1, stack.end());
  if (!shared_ || shared_->op != op || shared_->role != node.primitive->role ||
      shared_->input.get() != node.inputs[0].get() || shared_->results[result].isNone() ||
      !std::ranges::equal(shared_->options, options, is_same_option)) {
    issue();
    shared_.emplace(op, node.primitive->role, node.inputs[0], std::move(options), std::move(stack));
  }
  at::Tensor value = std::exchange(shared_->results[result], {}).toTensor();
  // Let go of the input, which the next op may then overwrite.
  if (std::ranges::all_of(shared_->results, &c10::IValue::isNone)) {
    shared_.reset();
  }
  return value;
}

at::Tensor AtenFallback::compute(Node& node) {
  const auto options = at::dtype(node.dtype).device(node.device);
  const Queue& queue = Queue::of(node.device);
  switch (node.kind) {
    case Kind::View:
      return read_view(node);
    case Kind::Constant:
      return queue.issue(LibraryCall{[&] { return at::scalar_tensor(node.scalars[0].scalar(), options); }})
          .expand(node.sizes);
    case Kind::Iota:
      return queue.issue(LibraryCall{[&] { return at::arange(node.numel, options); }});
    default:
      break;
  }
  c10::SmallVector<at::Tensor, 4> inputs;
  for (const NodePtr& input : node.inputs) {
    // A random op's first input is its elements' positions, of which it needs only the shape.
    const bool is_positions = inputs.empty() && node.has_role(Primitive::Role::Random);
    inputs.push_back(
        is_positions ? at::empty({}, options.dtype(at::kLong)).expand(node.sizes) : read(*input));
  }
  if (node.kind == Kind::Gather) {
    const ProfiledAs row("gather");
    return queue.issue(
        LibraryCall{[&] { return inputs[0].gather(node.dims, inputs[1].expand(node.sizes)); }, node.bytes()});
  }
  if (node.kind == Kind::Concat) {
    const ProfiledAs row("cat");
    return queue.issue(LibraryCall{[&] { return at::cat(at::TensorList(inputs), node.dims); }, node.bytes()});
  }
  TORCH_INTERNAL_ASSERT(node.primitive, "eagerlayout: an extern node was left for the ATen fallback");
  std::ranges::for_each(inputs, regularise_strides);
  const Primitive& primitive = *node.primitive;
  if (primitive.in_place && can_overwrite(node, 0)) {
    return call(*primitive.in_place, node, inputs);
  }
  // On the CPU, the page faults of a new result take longer than most ops.
  for (size_t position = 0; primitive.out && node.device.is_cpu() && position < inputs.size(); ++position) {
    if (can_overwrite(node, position)) {
      return call(*primitive.out, node, inputs, inputs[position]);
    }
  }
  return call(primitive.op, node, inputs);
}

void AtenFallback::store(Node& node, const std::optional<Dims>& strides) {
  if (node.is_buffer()) {
    return;
  }
  at::Tensor value = compute(node);
  if (node.kind == Kind::View || node.kind == Kind::Constant) {
    value = copy_as(value, strides ? *strides : preserved_strides({value.sizes(), value.strides()}));
  }
  TORCH_INTERNAL_ASSERT(value.scalar_type() == node.dtype && value.sizes().equals(node.sizes));
  // Store the result before the copy below, which may throw: if an input was overwritten in place, the
  // expression no longer gives the value.
  node.become_buffer(value.storage(), value.strides(), value.storage_offset());
  if (strides && !same_layout(node.sizes, node.strides, *strides)) {
    node.become_buffer(copy_as(value, *strides).storage(), *strides, 0);
  }
}

at::Tensor evaluate_copy(Node& node) {
  const NodePtr copy = GraphCopier().copy(node);
  return AtenFallback().read(*copy);
}

} // namespace eagerlayout
