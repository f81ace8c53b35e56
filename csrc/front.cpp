#include "torch_headers.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/PythonFallbackKernel.h>

#include "backward.h"
#include "convolution.h"
#include "decision.h"
#include "entry.h"
#include "flush.h"
#include "front.h"
#include "matmul.h"
#include "op_guards.h"
#include "ordering.h"
#include "recomputation.h"
#include "skip.h"
#include "stock.h"
#include "streams.h"
#include "values.h"
#include "views.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::impl::TorchDispatchModeTLS;

struct Registry {
  std::optional<c10::SafeKernelFunction> python_fallback;
  std::optional<torch::Library> composites;
  std::unordered_set<c10::OperatorName> fronted;
  std::unordered_map<std::string, std::unique_ptr<torch::Library>> libraries;
};

std::atomic<int64_t> generation = 0;

class InsideOp {
 public:
  explicit InsideOp(const c10::OperatorHandle& op) : outer_op_(std::exchange(current_op, &op)) {}
  ~InsideOp() {
    current_op = outer_op_;
    try {
      finish_owed_waits();
    } catch (const c10::Error&) {
      // The device has failed, which the program's next call reports.
    }
  }

 private:
  ModeOff off_;
  const c10::OperatorHandle* outer_op_;
};

// The program ordered its streams by the ops it called, so whatever they left undone must be done and waited
// for.
bool join_side_streams(const Call& call) {
  const auto on_side_stream = [](const at::Tensor* tensor) {
    return tensor->is_cuda() && !on_default_stream(tensor->device());
  };
  const bool found = call.several_gpus || !call.all_ordinary
      ? std::any_of(call.tensors.begin(), call.tensors.end(), on_side_stream)
      : !on_default_stream(call.device);
  if (found) {
    before_side_stream();
    Lock lock;
    flush("an op ran on another stream");
    for (const at::Tensor* tensor : call.tensors) {
      if (tensor->is_cuda()) {
        wait_for_deferred_work(tensor->device());
      }
    }
  }
  // A factory or a transfer may be given memory that a deferred read has only just let go of.
  for (size_t index = 0; index < call.count; ++index) {
    const c10::IValue& argument = call.argument(index);
    if (argument.isDevice() && names_side_stream(argument.toDevice())) {
      Lock lock;
      flush("an op ran on another stream");
      wait_for_deferred_work(argument.toDevice());
    }
  }
  return found;
}

bool runtime_is_off() {
  // torch.jit.trace records some ops by what their own kernels call.
  const bool traced = c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer);
  return traced || in_forked_child() || suspensions > 0 || Lock::held();
}

void run_as_stock(const Call& call, const char* reason) {
  expose_arguments(call, reason);
  call.redispatch();
}

void run(const Call& call, const Rule& rule) {
  const Rule::Kind kind = rule.kind.load(std::memory_order_relaxed);
  if (call.all_ordinary) {
    if (kind == Rule::Kind::View) {
      return run_view(call);
    }
    if (kind == Rule::Kind::Detach) {
      at::Tensor alias(call.tensors[0]->unsafeGetTensorImpl()->shallow_copy_and_detach(0, false));
      return call.finish(std::move(alias));
    }
  }
  const bool on_side_stream = join_side_streams(call);
  before_op(call, rule);
  if (call.all_ordinary && kind == Rule::Kind::Metadata) {
    return run_on_metadata(call);
  }
  if (on_side_stream) {
    return run_as_stock(call, "used on another stream");
  }
  if (kind == Rule::Kind::Opaque || !call.all_ordinary) {
    return run_as_stock(call, call.all_ordinary ? "the op has no rule" : "an unusual kind of tensor");
  }
  const char* reason = "the op needs eager's strides";
  if (kind == Rule::Kind::Convolution || kind == Rule::Kind::ConvolutionBackward) {
    if (kind == Rule::Kind::Convolution ? run_convolution(call, rule)
                                        : run_convolution_backward(call, rule)) {
      return;
    }
  } else if (
      rule.has_recipes && (call.any_cell || rule.policy->defers(call.device)) && run_recipes(call, rule)) {
    return;
  }
  if (rule.constraint != Rule::Constraint::Aligned || !run_aligned_matmul(call, rule)) {
    run_on_stand_ins(call, rule, reason);
  }
}

class Front final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const int64_t modes = TorchDispatchModeTLS::stack_len();
    const Policy* policy = modes > 0 ? policy_at(modes - 1) : nullptr;
    if (!policy) {
      return to_python(op, keys, stack);
    }
    const Call call(op, keys, *stack);
    if (!call.all_ordinary || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
      distrust_earlier_nodes();
    }
    if (modes > 1) {
      InsideOp inside(op);
      if (!runtime_is_off()) {
        join_side_streams(call);
      }
      expose_arguments(call, "another dispatch mode is on");
      return to_python(op, keys, stack);
    }
    // The handler declines, and the subclass's own ops come back here.
    if (call.any_subclass) {
      return to_python(op, keys, stack);
    }
    if (runtime_is_off()) {
      InsideOp inside(op);
      return run_as_stock(call, "the runtime is off");
    }
    if (C10_UNLIKELY(kernels_may_have_changed) && kernels_may_have_changed.exchange(false)) {
      PythonCall python;
      host().attr("check_kernels")();
    }
    if (C10_UNLIKELY(any_skips) && in_skipped_backward()) {
      InsideOp inside(op);
      join_side_streams(call);
      return run_as_stock(call, "the op is skipped");
    }
    // A custom op with a derivative always runs inside a custom function, and keeps its registered
    // constraint.
    const bool is_recomputed =
        policy->exact && may_be_recomputed() && op.schema().name().starts_with("aten::");
    const Rule& rule = rule_for(op, is_recomputed ? *policy->exact : *policy);
    if (rule.kind == Rule::Kind::Composite) {
      return call.redispatch();
    }
    if (C10_UNLIKELY(verifying) && !inside_check && call.all_ordinary && rule.kind >= Rule::Kind::Reads) {
      return to_python(op, keys, stack);
    }
    if (!run_simple_view(call, rule.view)) {
      InsideOp inside(op);
      if (is_recomputed && call.any_cell) {
        fix_arguments(call, rule);
      }
      run(call, rule);
    }
  }

 private:
  static void to_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    immortal<Registry>().python_fallback->callBoxed(op, keys, stack);
  }

  const Rule& rule_for(const c10::OperatorHandle& op, const Policy& policy) {
    const int64_t now = generation.load(std::memory_order_relaxed);
    for (const Rule* rule = rules_.load(std::memory_order_acquire); rule && rule->generation == now;
         rule = rule->next) {
      if (rule->policy == &policy) {
        return *rule;
      }
    }
    ++counters.python_calls;
    PythonCall python;
    const py::object answer = policy.rules.attr("rule")(op.schema().name(), op.schema().overload_name());
    const auto field = [&](const char* name) { return answer.attr(name).cast<uint64_t>(); };
    auto* rule = new Rule{
        &policy,
        now,
        static_cast<Rule::Kind>(field("kind")),
        static_cast<Rule::Constraint>(field("constraint")),
        static_cast<Rule::View>(field("view")),
        field("written"),
        field("structural"),
        field("weights"),
        field("unread"),
        field("image_ranks"),
        field("vectors"),
        field("parameters"),
        field("faulty_dtypes"),
        field("faulty_unless_zero"),
        field("faulty_without"),
        field("clones_unless_positive"),
        field("has_recipes") != 0,
        static_cast<Rule::Waits>(field("waits"))};
    rule->next = rules_;
    rules_ = rule;
    return *rule;
  }

  // Newest first. Grows under the GIL.
  std::atomic<const Rule*> rules_ = nullptr;
};

// Under any mode, max_pool1d avoids its own CPU kernel, for one that is far slower and gives other strides.
void max_pool1d_as_without_mode(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet,
    torch::jit::Stack* stack) {
  const at::Tensor& input = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  std::optional<InsideOp> inside;
  if (only_our_mode() && is_ordinary(input) && !(input.requires_grad() && c10::GradMode::is_enabled())) {
    inside.emplace(op);
  }
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

} // namespace

void front_all_ops() {
  Registry& registry = immortal<Registry>();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  if (!registry.python_fallback) {
    registry.python_fallback = dispatcher.findSchemaOrThrow("aten::add", "Tensor")
                                   .getComputedKernelForDispatchKey(DispatchKey::Python);
    registry.composites.emplace(torch::Library::IMPL, "aten", DispatchKey::AutogradCPU, __FILE__, __LINE__);
    registry.composites->impl(
        "max_pool1d", torch::CppFunction::makeFromBoxedFunction<&max_pool1d_as_without_mode>());
    register_unboxed_entries();
    register_op_guards();
  }
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (registry.fronted.count(name)) {
      continue;
    }
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.getNamespace() || op->hasKernelForDispatchKey(DispatchKey::Python)) {
      continue;
    }
    const std::string space(*name.getNamespace());
    std::unique_ptr<torch::Library>& library = registry.libraries[space];
    if (!library) {
      library = std::make_unique<torch::Library>(
          torch::Library::IMPL, space, DispatchKey::Python, __FILE__, __LINE__);
    }
    library->impl(
        c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Front>()));
    registry.fronted.insert(name);
  }
}

void run_without_mode(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack& stack,
    const char* reason) {
  const Call call(op, keys, stack);
  InsideOp inside(op);
  if (!runtime_is_off()) {
    join_side_streams(call);
  }
  expose_arguments(call, reason);
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;
  op.redispatchBoxed(call.any_subclass ? keys : keys.remove(DispatchKey::Python), &stack);
}

void forget_rules() {
  ++generation;
}

} // namespace eagerlayout
