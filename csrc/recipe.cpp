#include "torch_headers.h"

#include "flush.h"
#include "force.h"
#include "recipe.h"
#include "streams.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

Step::Op parse_op(const std::string& name) {
#define EAGERLAYOUT_MATCH(op) \
  if (name == #op) {          \
    return Step::Op::op;      \
  }
  EAGERLAYOUT_STEPS(EAGERLAYOUT_MATCH)
#undef EAGERLAYOUT_MATCH
  TORCH_INTERNAL_ASSERT(false, "eagerlayout: unknown recipe step ", name);
}

Number arithmetic(Step::Op op, const Number& a, const Number& b) {
  const bool whole = a.type != Number::Type::Float && b.type != Number::Type::Float;
  switch (op) {
    case Step::Op::Add:
      return whole ? Number::of(a.integer + b.integer) : Number::of(a.real + b.real);
    case Step::Op::Subtract:
      return whole ? Number::of(a.integer - b.integer) : Number::of(a.real - b.real);
    case Step::Op::Multiply:
      return whole ? Number::of(a.integer * b.integer) : Number::of(a.real * b.real);
    case Step::Op::Divide:
      return Number::of(a.real / b.real);
    case Step::Op::FloorDivide:
      return Number::of(b.integer == 0 ? 0 : a.integer / b.integer);
    case Step::Op::Equal:
      return Number::of(whole ? a.integer == b.integer : a.real == b.real);
    case Step::Op::Less:
      return Number::of(whole ? a.integer < b.integer : a.real < b.real);
    case Step::Op::LessEqual:
      return Number::of(whole ? a.integer <= b.integer : a.real <= b.real);
    case Step::Op::And:
      return Number::of(a.integer && b.integer);
    default:
      return Number::of(a.integer || b.integer);
  }
}

bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.unsafeGetTensorImpl()->unsafe_storage().is_alias_of(b.unsafeGetTensorImpl()->unsafe_storage());
}

// The state of one run.
class Machine {
 public:
  Machine(const Call& call, const Policy& policy, size_t registers, c10::SmallVectorImpl<at::Tensor>& results)
      : call_(call), policy_(policy), results_(results) {
    numbers_.resize_for_overwrite(registers);
    nodes_.resize(registers);
  }

  bool execute(const Step& step) {
    operands_ = step.operands;
    if (step.op == Step::Op::Require) {
      return number(0).integer != 0;
    }
    if (step.op < Step::Op::Require) {
      numbers_[step.target] = compute(step);
      return true;
    }
    if (step.op < Step::Op::Force && step.op != Step::Op::Expose) {
      nodes_[step.target] = build(step);
    } else {
      act(step);
    }
    for (int64_t index : step.last_uses) {
      nodes_[index].reset();
    }
    return true;
  }

  // A result may not stay pending on memory whose writes cannot be seen. Small inputs are copied instead.
  void settle() {
    constexpr int64_t kSmallShare = 8;
    if (const auto unwatchable = unwatchable_nodes(); !unwatchable.empty()) {
      int64_t bytes = 0;
      for (const NodePtr& node : unwatchable) {
        bytes += node->bytes();
      }
      if (results_[0].defined() && kSmallShare * bytes <= static_cast<int64_t>(results_[0].nbytes())) {
        copy_together(unwatchable);
      } else {
        force_results();
      }
    }
    protect_borrowed();
  }

 private:
  void force_results() const {
    for (const at::Tensor& result : results_) {
      if (const Cell* cell = result.defined() ? cell_of(result) : nullptr) {
        force(cell->node, std::nullopt, policy_);
      }
    }
  }

  // One launch copies all of a norm's vectors. protect_borrowed() would make one for each.
  void copy_together(c10::ArrayRef<NodePtr> borrowed) const {
    const auto is_alike = [&](const NodePtr& node) {
      return node->device.is_cuda() && node->device == call_.device && node->sizes == borrowed[0]->sizes &&
          is_dense(node->sizes, node->strides);
    };
    if (!policy_.compiles(call_.device) || !std::ranges::all_of(borrowed, is_alike)) {
      return;
    }
    c10::SmallVector<Root, 4> copies;
    for (const NodePtr& node : borrowed) {
      copies.push_back({make_copy(node)});
    }
    force({.roots = copies}, policy_);
    for (size_t i = 0; i < copies.size(); ++i) {
      if (borrowed[i]->watch) {
        stop_borrowing(*borrowed[i]);
        borrowed[i]->become(*copies[i].node);
      }
    }
  }

  const at::Tensor& tensor(size_t operand) const {
    return *call_.tensors[operands_[operand]];
  }
  const Number& number(size_t operand) const {
    return numbers_[operands_[operand]];
  }
  const NodePtr& node(size_t operand) const {
    return nodes_[operands_[operand]];
  }
  Dims integers(size_t first, size_t end) const {
    Dims values;
    for (size_t i = first; i < end; ++i) {
      values.push_back(number(i).integer);
    }
    return values;
  }
  c10::SmallVector<Number, 4> numbers(size_t first) const {
    c10::SmallVector<Number, 4> values;
    for (size_t i = first; i < operands_.size(); ++i) {
      values.push_back(number(i));
    }
    return values;
  }
  c10::SmallVector<NodePtr, 4> nodes(size_t first, size_t end) const {
    c10::SmallVector<NodePtr, 4> values;
    for (size_t i = first; i < end; ++i) {
      values.push_back(node(i));
    }
    return values;
  }

  Number compute(const Step& step) const {
    switch (step.op) {
      case Step::Op::Literal:
        return step.literal;
      case Step::Op::Argument:
        return Number::of(call_.argument(operands_[0]).toScalar());
      case Step::Op::Item:
        return Number::of(call_.argument(operands_[0]).toListRef()[operands_[1]].toScalar());
      case Step::Op::HostValue:
        return Number::of(at::native::_local_scalar_dense_cpu(tensor(0)));
      case Step::Op::Size:
        return Number::of(tensor(0).sizes()[operands_[1]]);
      case Step::Op::Numel:
        return Number::of(tensor(0).numel());
      case Step::Op::NeedsGrad:
        return Number::of(call_.needs_grad);
      case Step::Op::Not:
        return Number::of(number(0).integer == 0);
      default:
        return step.op < Step::Op::Not ? arithmetic(step.op, number(0), number(1))
                                       : Number::of(holds(step.op));
    }
  }

  bool holds(Step::Op fact) const {
    const at::Tensor& subject = tensor(0);
    switch (fact) {
      case Step::Op::IsHidden:
        return is_hidden(subject);
      case Step::Op::IsPending:
        return is_pending(subject);
      case Step::Op::IsLazy:
        return cell_of(subject) != nullptr;
      case Step::Op::IsFoldable:
      case Step::Op::IsRebindable: {
        const Cell* cell = cell_of(subject);
        return cell && covers_cell(subject, *cell) &&
            (fact == Step::Op::IsRebindable || cell->node->foldable);
      }
      case Step::Op::IsWritable:
        return subject.is_non_overlapping_and_dense();
      case Step::Op::IsContiguous:
        return subject.is_contiguous();
      case Step::Op::IsChannelsLast:
        return subject.suggest_memory_format() != at::MemoryFormat::Contiguous;
      case Step::Op::Separate:
        return !share_storage(subject, tensor(1)) ||
            (subject.sizes() == tensor(1).sizes() && subject.strides() == tensor(1).strides() &&
             subject.storage_offset() == tensor(1).storage_offset() && subject.dtype() == tensor(1).dtype());
      case Step::Op::Disjoint:
        return !share_storage(subject, tensor(1));
      default: {
        Dims sizes(subject.sizes());
        for (size_t i = 1; i < operands_.size(); ++i) {
          if (!broadcast_into(sizes, tensor(i).sizes())) {
            return false;
          }
        }
        return fact == Step::Op::Broadcast || subject.sizes().equals(sizes);
      }
    }
  }

  NodePtr build(const Step& step) {
    const size_t count = operands_.size();
    switch (step.op) {
      case Step::Op::Value:
      case Step::Op::Weight: {
        NodePtr value = step.op == Step::Op::Weight && !cell_of(tensor(0)) ? borrow_weight(tensor(0))
                                                                           : value_of(tensor(0));
        arguments_.push_back(value.get());
        return value;
      }
      case Step::Op::Apply: {
        const size_t input_count = count - step.primitive->scalar_types.size();
        const auto inputs = nodes(0, input_count);
        Dims sizes = inputs[0]->sizes;
        for (size_t i = 1; i < input_count; ++i) {
          TORCH_INTERNAL_ASSERT(
              broadcast_into(sizes, inputs[i]->sizes), "eagerlayout: a recipe lacks a guard");
        }
        return make_pointwise(*step.primitive, sizes, inputs, numbers(input_count));
      }
      case Step::Op::Reduce:
        return make_reduction(*step.primitive, node(2), operands_[0], operands_[1], numbers(3));
      case Step::Op::Reshape:
        return make_reshape(node(0), integers(1, count));
      case Step::Op::View: {
        const size_t middle = 2 + (count - 2) / 2;
        const Dims sizes = integers(2, middle), strides = integers(middle, count);
        return make_view(node(0), row_major_strides(node(0)->sizes), {sizes, strides}, number(1).integer);
      }
      case Step::Op::Copy:
        return make_copy(node(0));
      case Step::Op::Concat:
        return make_concat(nodes(1, count), operands_[0]);
      case Step::Op::Constant:
        return make_constant(number(0), integers(1, count), step.dtype, call_.device);
      default:
        return make_node(Node::Kind::Index, integers(0, 1), at::kLong, call_.device);
    }
  }

  void force_together() {
    const size_t stored = operands_[0], written = operands_[1];
    c10::SmallVector<Root, 6> roots;
    c10::SmallVector<Node*, 2> read_again;
    size_t next = 2;
    for (; roots.size() < stored; ++next) {
      roots.push_back({node(next)});
    }
    for (; roots.size() < stored + written; next += 2) {
      roots.push_back({node(next), std::nullopt, &tensor(next + 1)});
    }
    for (; next < operands_.size(); ++next) {
      read_again.push_back(node(next).get());
    }
    force({.roots = roots, .arguments = arguments_, .read_again = read_again}, policy_);
  }

  void act(const Step& step) {
    switch (step.op) {
      case Step::Op::Expose:
        expose(tensor(0), "written in place");
        // Trips a copy-on-write of torch's own.
        tensor(0).mutable_data_ptr();
        break;
      case Step::Op::Force:
        force_together();
        break;
      case Step::Op::Rebind:
        cell_of(tensor(0))->write(node(1), tensor(0).strides(), policy_);
        break;
      case Step::Op::DropoutMask: {
        // The mask depends on the layout, the dtype and the generator, but not on the values.
        OnDefaultStream stream(call_.device);
        const at::Tensor blank =
            at::empty_strided(tensor(0).sizes(), tensor(0).strides(), tensor(0).options());
        nodes_[step.target] = make_buffer(std::get<1>(at::native_dropout(blank, number(1).real, true)));
        break;
      }
      case Step::Op::Assert: {
        OnDefaultStream stream(call_.device);
        at::_assert_async(read_node_as(node(0), {}, policy_), "a target is out of range");
        break;
      }
      case Step::Op::Return: {
        c10::SmallVector<const at::Tensor*, 4> models;
        for (size_t i = 2; i < operands_.size(); ++i) {
          models.push_back(operands_[i] < 0 ? nullptr : &tensor(i));
        }
        const Dims strides = visible_strides(static_cast<VisibleRule>(operands_[1]), node(0)->sizes, models);
        results_.push_back(make_lazy(node(0), strides, policy_));
        break;
      }
      case Step::Op::ReturnArgument:
        results_.push_back(tensor(0));
        break;
      case Step::Op::ReturnEmpty:
        results_.push_back(make_tensor(allocate_empty(), step.dtype, {0, 1}, 0));
        break;
      default:
        results_.emplace_back();
    }
  }

  c10::Storage allocate_empty() const {
    c10::Allocator* allocator = allocator_of(call_.device.type());
    return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, call_.device), allocator, true};
  }

  const Call& call_;
  const Policy& policy_;
  c10::SmallVectorImpl<at::Tensor>& results_;
  IntArrayRef operands_;
  c10::SmallVector<Number, 96> numbers_;
  c10::SmallVector<NodePtr, 96> nodes_;
  // Compared, never followed.
  c10::SmallVector<Node*, 8> arguments_;
};

} // namespace

Recipe::Recipe(py::handle steps) {
  for (py::handle item : steps) {
    Step step{parse_op(item.attr("op").cast<std::string>()), item.attr("target").cast<int64_t>()};
    const auto operands = item.attr("operands").cast<std::vector<int64_t>>();
    const auto last_uses = item.attr("last_uses").cast<std::vector<int64_t>>();
    step.operands.assign(operands.begin(), operands.end());
    step.last_uses.assign(last_uses.begin(), last_uses.end());
    const py::object payload = item.attr("payload");
    if (step.op == Step::Op::Literal) {
      step.literal = py::isinstance<py::bool_>(payload) ? Number::of(payload.cast<bool>())
          : py::isinstance<py::int_>(payload)           ? Number::of(payload.cast<int64_t>())
                                                        : Number::of(payload.cast<double>());
    } else if (step.op == Step::Op::Apply || step.op == Step::Op::Reduce) {
      step.primitive = payload.cast<const Primitive*>();
    } else if (!payload.is_none()) {
      step.dtype = payload.cast<ScalarType>();
    }
    registers_ = std::max<size_t>(registers_, step.target + 1);
    steps_.push_back(std::move(step));
  }
}

bool Recipe::run(const Call& call, const Policy& policy, c10::SmallVectorImpl<at::Tensor>& results) const {
  Machine machine(call, policy, registers_, results);
  for (const Step& step : steps_) {
    if (!machine.execute(step)) {
      return false;
    }
  }
  machine.settle();
  limit_pinned_memory();
  return true;
}

Dims visible_strides(VisibleRule rule, IntArrayRef sizes, c10::ArrayRef<const at::Tensor*> operands) {
  switch (rule) {
    case VisibleRule::Contiguous:
      return row_major_strides(sizes);
    case VisibleRule::ChannelsLast:
      return channels_last_strides(sizes);
    case VisibleRule::Preserved:
      return preserved_strides({operands[0]->sizes(), operands[0]->strides()});
    case VisibleRule::Suggested: {
      const at::MemoryFormat format = operands[0]->suggest_memory_format();
      const auto agrees = [&](const at::Tensor* other) { return other->suggest_memory_format() == format; };
      const bool unanimous = std::all_of(operands.begin(), operands.end(), agrees);
      return format_strides(sizes, unanimous ? format : at::MemoryFormat::Contiguous);
    }
    case VisibleRule::Iterator:
      break;
  }
  c10::SmallVector<Strided, 4> layouts;
  for (const at::Tensor* operand : operands) {
    layouts.push_back(operand ? Strided{operand->sizes(), operand->strides()} : Strided{});
  }
  return iterator_strides(sizes, layouts);
}

} // namespace eagerlayout
