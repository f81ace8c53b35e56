#include "ops/lowering_vm.h"

#include "base/tensors.h"
#include "device/generator.h"
#include "eval/evaluate.h"
#include "eval/writes.h"
#include "ir/write_barrier.h"
#include "ops/indexing.h"
#include "ops/visible_strides.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

Step::Op parse_op(const std::string& name) {
#define EAGERLAYOUT_MATCH(op) \
  if (name == #op) {          \
    return Step::Op::op;      \
  }
  EAGERLAYOUT_STEPS(EAGERLAYOUT_MATCH)
#undef EAGERLAYOUT_MATCH
  TORCH_INTERNAL_ASSERT(false, "eagerlayout: unknown lowering step ", name);
}

bool have_same_elements(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset() &&
      a.dtype() == b.dtype();
}

// The node of a lazy tensor that covers its whole storage, or else null.
const Node* whole_value(const at::Tensor& tensor) {
  const LazyStorage* lazy = lazy_storage_of(tensor);
  return lazy && covers_storage(tensor, *lazy) ? lazy->node.get() : nullptr;
}

// Whether eager's tensor would start at an address that allows the widest loads. A lazy one has no memory
// yet.
bool starts_aligned(const at::Tensor& tensor) {
  return address_of(tensor) % kVectorBytes == 0;
}

// The registers for one run of a lowering.
class Machine {
 public:
  Machine(const Call& call, const Policy& policy, size_t registers, c10::SmallVectorImpl<at::Tensor>& results)
      : call_(call), policy_(policy), results_(results) {
    numbers_.resize_for_overwrite(registers);
    nodes_.resize(registers);
  }

  // False if the step is a guard that fails.
  bool execute(const Step& step) {
    operands_ = step.operands;
    if (!perform(step)) {
      return false;
    }
    for (int64_t index : step.last_uses) {
      nodes_[index].reset();
    }
    return true;
  }

 private:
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

  // The switch has no default, so that the compiler reports a step that it lacks.
  C10_ALWAYS_INLINE bool perform(const Step& step) {
    using Op = Step::Op;
    const size_t count = operands_.size();
    const auto set_number = [&](auto value) {
      numbers_[step.target] = Number::of(value);
      return true;
    };
    const auto set_node = [&](NodePtr value) {
      nodes_[step.target] = std::move(value);
      return true;
    };
    // Uses integer arithmetic, unless an operand is a float.
    const auto combine = [&](auto operation) {
      const Number &a = number(0), &b = number(1);
      return a.type != Number::Type::Float && b.type != Number::Type::Float
          ? set_number(operation(a.integer, b.integer))
          : set_number(operation(a.real, b.real));
    };
    const auto add_result = [&](at::Tensor result) {
      results_.push_back(std::move(result));
      return true;
    };
    switch (step.op) {
      // Numbers.
      case Op::Literal:
        numbers_[step.target] = step.literal;
        return true;
      case Op::Argument:
        return set_number(call_.argument(operands_[0]).toScalar());
      case Op::Item:
        return set_number(call_.argument(operands_[0]).toListRef()[operands_[1]].toScalar());
      case Op::HostValue:
        return set_number(at::native::_local_scalar_dense_cpu(tensor(0)));
      case Op::Size:
        return set_number(tensor(0).sizes()[operands_[1]]);
      case Op::Stride:
        return set_number(tensor(0).strides()[operands_[1]]);
      case Op::IsCaptured:
        return set_number(Lane::current(call_.device).capture != 0);
      case Op::IsDeterministic:
        return set_number(at::globalContext().deterministicAlgorithms());
      case Op::Numel:
        return set_number(tensor(0).numel());
      case Op::NeedsGrad:
        return set_number(call_.needs_grad);
      case Op::Add:
        return combine(std::plus());
      case Op::Subtract:
        return combine(std::minus());
      case Op::Multiply:
        return combine(std::multiplies());
      case Op::Divide:
        return set_number(number(0).real / number(1).real);
      case Op::FloorDivide:
        return set_number(number(1).integer == 0 ? 0 : number(0).integer / number(1).integer);
      case Op::Equal:
        return combine(std::equal_to());
      case Op::Less:
        return combine(std::less());
      case Op::LessEqual:
        return combine(std::less_equal());
      case Op::And:
        return set_number(number(0).integer && number(1).integer);
      case Op::Or:
        return set_number(number(0).integer || number(1).integer);
      case Op::Not:
        return set_number(number(0).integer == 0);

      // Facts about tensors, and the guard that tests one.
      case Op::IsHidden:
        return set_number(is_hidden(tensor(0)));
      case Op::IsPending:
        return set_number(is_pending(tensor(0)));
      case Op::IsLazy:
        return set_number(lazy_storage_of(tensor(0)) != nullptr);
      case Op::CanDeferWrite:
        return set_number(!lazy_storage_of(tensor(0)) && can_defer_write(tensor(0)));
      case Op::IsAligned:
        return set_number(starts_aligned(tensor(0)));
      case Op::IsFoldable: {
        const Node* whole = whole_value(tensor(0));
        return set_number(whole && whole->foldable);
      }
      case Op::IsRebindable:
        return set_number(whole_value(tensor(0)) != nullptr);
      case Op::IsDense:
        return set_number(tensor(0).is_non_overlapping_and_dense());
      case Op::IsContiguous:
        return set_number(tensor(0).is_contiguous());
      case Op::IsChannelsLast:
        return set_number(tensor(0).suggest_memory_format() != at::MemoryFormat::Contiguous);
      case Op::Broadcast:
        return set_number(broadcast_sizes().has_value());
      case Op::BroadcastTo: {
        const std::optional<Dims> sizes = broadcast_sizes();
        return set_number(sizes && tensor(0).sizes().equals(*sizes));
      }
      case Op::Separate:
        return set_number(!share_storage(tensor(0), tensor(1)) || have_same_elements(tensor(0), tensor(1)));
      case Op::Disjoint:
        return set_number(!share_storage(tensor(0), tensor(1)));
      case Op::InRange:
        return set_number(is_in_range(tensor(0), number(1).integer, number(2).integer, number(3).integer));
      case Op::Require:
        return number(0).integer != 0;

      // Nodes.
      case Op::Value:
        return set_node(argument(value_of(tensor(0))));
      case Op::Weight:
        return set_node(argument(weight_of(tensor(0))));
      case Op::Apply:
        return set_node(apply(*step.primitive));
      case Op::Reduce:
        return set_node(make_reduction(*step.primitive, node(2), operands_[0], operands_[1], numbers(3)));
      case Op::Reshape:
        return set_node(make_reshape(node(0), integers(1, count)));
      case Op::View: {
        const size_t middle = 2 + (count - 2) / 2;
        const Dims sizes = integers(2, middle), strides = integers(middle, count);
        return set_node(
            make_view(node(0), row_major_strides(node(0)->sizes), {sizes, strides}, number(1).integer));
      }
      case Op::Concat:
        return set_node(concatenate(nodes(1, count), operands_[0]));
      case Op::Gather:
        return set_node(make_gather(node(1), operands_[0], node(2)));
      case Op::Constant:
        return set_node(make_constant(number(0), integers(1, count), step.dtype, call_.device));
      case Op::WordAt: {
        c10::DataPtr word(reinterpret_cast<void*>(number(0).integer), call_.device);
        c10::Storage storage(
            c10::Storage::use_byte_size_t(), sizeof(int64_t), std::move(word), nullptr, false);
        return set_node(make_buffer(Operand{std::move(storage), nullptr, at::kLong, {}, {}}));
      }
      case Op::Iota:
        return set_node(make_node(Node::Kind::Iota, integers(0, 1), at::kLong, call_.device));

      // Effects, which follow every guard.
      case Op::Escape:
        escape_for_queued_write(tensor(0));
        return true;
      case Op::Evaluate:
        evaluate_together();
        return true;
      case Op::StoreChannelsLast:
        return set_node(stored_as(node(0), channels_last_strides(node(0)->sizes), policy_));
      case Op::PrepareToAssign:
        prepare_to_assign(tensor(0));
        return true;
      case Op::Assign:
        assign(tensor(0), node(1), policy_);
        return true;
      case Op::Scatter:
        scatter_add(results_.back(), operands_[0], node(1), node(2), policy_);
        return true;
      case Op::ReserveDraws: {
        const auto [seed, offset] = reserve_draws(call_.device, number(0).integer);
        numbers_[operands_[1]] = Number::of(seed);
        return set_number(offset);
      }
      case Op::ReserveGraphDraws: {
        const GraphDraws draws = reserve_draws_in_graph(call_.device, number(0).integer);
        numbers_[operands_[1]] = Number::of(draws.seed_address);
        numbers_[operands_[2]] = Number::of(draws.offset_address);
        return set_number(draws.offset);
      }
      case Op::Assert:
        assert_on_device(node(0), step.reason, policy_);
        return true;

      // Results.
      case Op::Return:
        return add_result(make_lazy(node(0), result_strides(), policy_));
      case Op::ReturnArgument:
        return add_result(tensor(0));
      case Op::ReturnEmpty:
        return add_result(make_tensor(allocate_empty(), step.dtype, {0, 1}, 0));
      case Op::ReturnNothing:
        return add_result({});
    }
    TORCH_INTERNAL_ASSERT(false, "eagerlayout: unknown lowering step ", static_cast<int>(step.op));
  }

  // The shape that all the operands broadcast to, if there is one.
  std::optional<Dims> broadcast_sizes() const {
    Dims sizes(tensor(0).sizes());
    for (size_t i = 1; i < operands_.size(); ++i) {
      if (!broadcast_into(sizes, tensor(i).sizes())) {
        return std::nullopt;
      }
    }
    return sizes;
  }

  NodePtr argument(NodePtr value) {
    arguments_.push_back(value.get());
    return value;
  }

  NodePtr apply(const Primitive& primitive) const {
    const size_t input_count = operands_.size() - primitive.scalar_types.size();
    const auto inputs = nodes(0, input_count);
    Dims sizes = inputs[0]->sizes;
    for (size_t i = 1; i < input_count; ++i) {
      TORCH_INTERNAL_ASSERT(broadcast_into(sizes, inputs[i]->sizes), "eagerlayout: a lowering lacks a guard");
    }
    return make_pointwise(primitive, sizes, inputs, numbers(input_count));
  }

  // A kernel reads many pieces only from memory.
  NodePtr concatenate(c10::ArrayRef<NodePtr> pieces, int64_t dim) const {
    if (pieces.size() > kMaxSelectedPieces) {
      Batch batch;
      for (const NodePtr& piece : pieces) {
        if (!piece->is_batched && !locate(*piece)) {
          evaluate({.roots = Root{piece}}, policy_, batch);
        }
      }
      batch.finish();
    }
    return make_concat(pieces, dim);
  }

  void evaluate_together() {
    const size_t stored = operands_[0], written = operands_[1];
    c10::SmallVector<Root, 6> roots;
    c10::SmallVector<Node*, 2> read_again;
    size_t next = 2;
    for (; roots.size() < stored; ++next) {
      roots.push_back({node(next)});
    }
    c10::SmallVector<Operand, 2> destinations(written);
    for (Operand& destination : destinations) {
      destination = destination_for(tensor(next + 1), policy_);
      roots.push_back({node(next), std::nullopt, &destination});
      next += 2;
    }
    for (; next < operands_.size(); ++next) {
      read_again.push_back(node(next).get());
    }
    evaluate({.roots = roots, .arguments = arguments_, .read_again = read_again}, policy_);
  }

  Dims result_strides() const {
    c10::SmallVector<const at::Tensor*, 4> models;
    for (size_t i = 2; i < operands_.size(); ++i) {
      models.push_back(operands_[i] < 0 ? nullptr : &tensor(i));
    }
    return visible_strides(static_cast<VisibleRule>(operands_[1]), node(0)->sizes, models);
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
  c10::SmallVector<Use, 96> nodes_;
  // Only compared by address, never dereferenced.
  c10::SmallVector<Node*, 8> arguments_;
};

} // namespace

Lowering::Lowering(py::handle steps) {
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
    } else if (step.op == Step::Op::Require) {
      step.reason = payload.is_none() ? nullptr : intern(payload.attr("value").cast<std::string>());
    } else if (step.op == Step::Op::Assert) {
      step.reason = intern(payload.cast<std::string>());
    } else if (!payload.is_none()) {
      step.dtype = payload.cast<ScalarType>();
    }
    registers_ = std::max<size_t>(registers_, step.target + 1);
    steps_.push_back(std::move(step));
  }
}

bool Lowering::run(const Call& call, const Policy& policy, c10::SmallVectorImpl<at::Tensor>& results) const {
  Machine machine(call, policy, registers_, results);
  for (const Step& step : steps_) {
    if (!machine.execute(step)) {
      return false;
    }
  }
  return true;
}

const Step* Lowering::objection(const Call& call, const Policy& policy) const {
  c10::SmallVector<at::Tensor, 1> no_results;
  Machine machine(call, policy, registers_, no_results);
  // The steps up to the last guard have no effects.
  const auto is_guard = [](const Step& step) { return step.op == Step::Op::Require; };
  const auto end = std::find_if(steps_.rbegin(), steps_.rend(), is_guard).base();
  const auto failed =
      std::find_if_not(steps_.begin(), end, [&](const Step& step) { return machine.execute(step); });
  return failed == end ? nullptr : &*failed;
}

} // namespace eagerlayout
