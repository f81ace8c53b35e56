#include "dispatch/interceptor.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>

#include "base/report.h"
#include "base/tensors.h"
#include "dispatch/backward_thread.h"
#include "dispatch/bypass.h"
#include "dispatch/decompositions.h"
#include "dispatch/ordering.h"
#include "dispatch/recomputation.h"
#include "dispatch/shortcuts.h"
#include "dispatch/skip.h"
#include "dispatch/stream_joins.h"
#include "dispatch/unfused.h"
#include "ops/call.h"
#include "ops/conv/convolution.h"
#include "ops/fallback.h"
#include "ops/foreach.h"
#include "ops/lowering_cache.h"
#include "ops/matmul/onednn.h"
#include "ops/matmul/padding.h"
#include "ops/rule.h"
#include "ops/views.h"
#include "tensor/reducer.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::impl::TorchDispatchModeTLS;

struct Registry {
  std::optional<c10::SafeKernelFunction> python_fallback;
  std::optional<torch::Library> composites;
  std::unordered_set<c10::OperatorName> intercepted;
  std::unordered_map<std::string, std::unique_ptr<torch::Library>> libraries;
};

constexpr char kOnForeignStream[] = "another library owns the stream, or has its handle";

std::atomic<int64_t> generation = 0;

void run_on_plain_tensors(const Call& call, const char* reason) {
  escape_arguments(call, reason);
  call.redispatch();
}

// Whether the program could get a float32 result from the op's own kernel, where ours has half precision.
bool may_see_widened_result(const Call& call, const Rule& rule) {
  if (!rule.widens_under_autocast || !at::autocast::is_autocast_enabled(call.device.type()) ||
      call.tensors.empty() || !at::isReducedFloatingType(call.tensors[0]->scalar_type())) {
    return false;
  }
  // The engine casts a derivative's gradients to their inputs' dtypes. So in a backward pass only the
  // program's own code can tell: a hook, a custom function or a checkpoint.
  const auto node = torch::autograd::get_current_node();
  return !node || has_hooks(*node) || may_be_recomputed();
}

// False, with nothing done, if the op's own kernel must run.
bool run_optimised(const Call& call, const Rule& rule, Rule::Kind kind) {
  if (may_see_widened_result(call, rule)) {
    call.why_unfused = "autocast applies to the ops that its kernel calls";
    return false;
  }
  switch (kind) {
    case Rule::Kind::Convolution:
      return run_convolution(call, rule);
    case Rule::Kind::ConvolutionBackward:
      return run_convolution_backward(call, rule);
    case Rule::Kind::Matmul:
      return run_aligned_matmul(call, rule) || (call.device.is_cpu() && run_onednn_matmul(call, rule));
    default:
      return rule.has_lowerings && (call.any_lazy || rule.policy->defers(call.device, call.elements)) &&
          (kind == Rule::Kind::Foreach ? run_foreach(call, rule) : run_lowerings(call, rule));
  }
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
  const bool on_foreign_stream = !join_streams(call);
  before_op(call, rule);
  if (call.all_ordinary && kind == Rule::Kind::Metadata) {
    call.why_unfused = on_foreign_stream ? kOnForeignStream : nullptr;
    if (on_foreign_stream || !run_optimised(call, rule, kind)) {
      run_on_metadata(call);
    }
    return;
  }
  if (on_foreign_stream) {
    return run_on_plain_tensors(call, kOnForeignStream);
  }
  if (!call.all_ordinary) {
    return run_on_plain_tensors(call, "an argument is not an ordinary dense tensor on the CPU or a CUDA GPU");
  }
  if (kind == Rule::Kind::Opaque) {
    call.why_unfused = "";
    return run_on_plain_tensors(call, "the op needs its arguments in memory");
  }
  if (!run_optimised(call, rule, kind)) {
    run_on_aliases(call, rule);
  }
}

class Interceptor final : public c10::OperatorKernel {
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
        join_streams(call);
      }
      escape_arguments(call, "another dispatch mode is on");
      return run_reporting_unfused(call, *policy, [&] { to_python(op, keys, stack); });
    }
    // The mode's Python handler declines, so the subclass runs, and the ops that it calls come back here.
    if (call.any_subclass) {
      return to_python(op, keys, stack);
    }
    if (runtime_is_off()) {
      InsideOp inside(op);
      return run_reporting_unfused(call, *policy, [&] { run_on_plain_tensors(call, why_runtime_is_off()); });
    }
    check_kernels();
    if (C10_UNLIKELY(process.any_skips) && in_skipped_backward()) {
      InsideOp inside(op);
      join_streams(call);
      return run_reporting_unfused(call, *policy, [&] { run_on_plain_tensors(call, "the op is skipped"); });
    }
    // Only ATen ops switch to the exact policy. A custom op with a derivative always runs inside a custom
    // function, which looks like a checkpoint, and must keep its registered constraint.
    const bool is_recomputed =
        policy->exact && may_be_recomputed() && op.schema().name().starts_with("aten::");
    const Rule& rule = rule_for(op, is_recomputed ? *policy->exact : *policy);
    if (rule.kind == Rule::Kind::Composite) {
      return call.redispatch();
    }
    if (C10_UNLIKELY(process.verifying) && !thread_state.inside_check && call.all_ordinary &&
        rule.computes()) {
      return to_python(op, keys, stack);
    }
    if (rule.decomposition != Rule::Decomposition::None && run_decomposed(call, rule)) {
      return;
    }
    InsideOp inside(op);
    if (C10_UNLIKELY(thread_state.reduced_gradient)) {
      thread_state.writes_bucket = is_bucket_write(op, call.tensors);
    }
    if (is_recomputed && call.any_lazy && rule.kind != Rule::Kind::View) {
      join_streams(call);
      evaluate_pending_arguments(call, rule);
    }
    run_reporting_unfused(call, *rule.policy, [&] { run(call, rule); });
    if (rule.kind != Rule::Kind::View) {
      leave_streams(call);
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
        .policy = &policy,
        .generation = now,
        .kind = static_cast<Rule::Kind>(field("kind")),
        .constraint = static_cast<Rule::Constraint>(field("constraint")),
        .waits = static_cast<Rule::Waits>(field("waits")),
        .written = field("written"),
        .structural = field("structural"),
        .weights = field("weights"),
        .unread = field("unread"),
        .has_lowerings = field("has_lowerings") != 0,
        .queues = static_cast<Rule::Queues>(field("queues")),
        .dropout = field("dropout"),
        .decomposition = static_cast<Rule::Decomposition>(field("decomposition")),
        .widens_under_autocast = field("widens_under_autocast") != 0};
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

void intercept_all_ops() {
  Registry& registry = immortal<Registry>();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  if (!registry.python_fallback) {
    registry.python_fallback = dispatcher.findSchemaOrThrow("aten::add", "Tensor")
                                   .getComputedKernelForDispatchKey(DispatchKey::Python);
    registry.composites.emplace(torch::Library::IMPL, "aten", DispatchKey::AutogradCPU, __FILE__, __LINE__);
    registry.composites->impl(
        "max_pool1d", torch::CppFunction::makeFromBoxedFunction<&max_pool1d_as_without_mode>());
  }
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (registry.intercepted.count(name)) {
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
        c10::toString(name).c_str(),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>()));
    registry.intercepted.insert(name);
  }
}

void forget_rules() {
  ++generation;
}

} // namespace eagerlayout
