#include "dispatch/backward_thread.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/policy.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/streams.h"
#include "dispatch/linear.h"
#include "dispatch/serial_pass.h"
#include "ir/loans.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

// Autograd numbers each thread's nodes in the order in which it makes them.
thread_local uint64_t first_trusted_node = std::numeric_limits<uint64_t>::max();

// The graph below `roots`, if every node in it is built in, has no hooks, runs on one device, and was made by
// this thread with a sequence number of at least `first_node`.
std::optional<BackwardGraph> self_contained_graph(c10::ArrayRef<autograd::Node*> roots, uint64_t first_node) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const c10::Device device = roots[0]->device();
  return BackwardGraph::walk(roots, [&](autograd::Node& node) {
    const bool trusted = is_built_in(node) ? node.thread_id() == thread && node.sequence_nr() >= first_node
                                           : typeid(node) == typeid(autograd::AccumulateGrad);
    return trusted && !has_hooks(node) && node.device() == device;
  });
}

template <class Predicate>
bool is_tuple_of_tensors(py::handle tuple, Predicate wanted) {
  const auto is_fit = [&](py::handle item) {
    return THPVariable_Check(item.ptr()) && is_ordinary(THPVariable_Unpack(item.ptr())) &&
        wanted(THPVariable_Unpack(item.ptr()));
  };
  return py::isinstance<py::tuple>(tuple) && std::all_of(tuple.begin(), tuple.end(), is_fit);
}

// The engine's positional arguments.
enum EngineArgument { kOutputs, kGradients, kRetainGraph, kCreateGraph, kInputs, kEngineArguments };

// The nodes where the backward pass starts. Empty if the arguments alone rule out running it on this thread.
std::vector<autograd::Node*> roots_of(const py::args& arguments) {
  std::vector<autograd::Node*> roots;
  const auto add_root = [&](const at::Tensor& output) { return roots.emplace_back(output.grad_fn().get()); };
  // With `create_graph`, new nodes take their sequence numbers, and so the order of later sums, from the
  // thread. A pass whose `inputs` are not leaves may be far smaller than the graph that we would walk.
  const bool is_usual = arguments.size() >= kEngineArguments && arguments[kCreateGraph].ptr() == Py_False &&
      is_tuple_of_tensors(arguments[kInputs], std::mem_fn(&at::Tensor::is_leaf)) &&
      is_tuple_of_tensors(arguments[kGradients], std::mem_fn(&at::Tensor::defined)) &&
      is_tuple_of_tensors(arguments[kOutputs], add_root);
  return is_usual ? roots : std::vector<autograd::Node*>();
}

// The pass's graph, if the pass should run on this thread.
std::optional<BackwardGraph> graph_to_run_here(const py::args& arguments) {
  static thread_local bool last_ran_here = false;
  const Policy* policy = only_our_mode();
  const std::vector<autograd::Node*> roots =
      policy || last_ran_here ? roots_of(arguments) : std::vector<autograd::Node*>();
  std::optional<BackwardGraph> graph;
  if (!roots.empty()) {
    const c10::Device device = roots[0]->device();
    const Lane* lane = lane_for_ops(device);
    if ((lane && lane->capture) || (process.suspensions > 0 && !on_default_stream(device))) {
      // cuBLAS initialises each thread on first use, which a CUDA graph capture forbids. So a captured pass
      // runs on the same thread as the pass before it, which was its warm-up.
      graph = last_ran_here ? self_contained_graph(roots, 0) : std::nullopt;
    } else if (lane && policy && (device.is_cpu() || policy->defers(device)) && process.suspensions == 0) {
      graph = self_contained_graph(roots, first_trusted_node);
    }
  }
  last_ran_here = graph && roots[0]->device().is_cuda();
  return graph;
}

// The engine's arguments for a serial pass, if this is a pass from one tensor into every leaf.
py::tuple with_serial_pass(const py::args& arguments, const py::kwargs& keywords, BackwardGraph graph) {
  const py::tuple outputs = arguments[kOutputs];
  const at::Tensor& root = THPVariable_Unpack(outputs[0].ptr());
  const bool is_whole = outputs.size() == 1 && py::len(arguments[kInputs]) == 0 &&
      keywords.contains("accumulate_grad") && keywords["accumulate_grad"].ptr() == Py_True;
  const at::Tensor stand_in =
      is_whole && only_our_mode() && process.suspensions == 0 && lane_for_ops(root.device())
      ? as_serial_pass(root, std::move(graph))
      : at::Tensor();
  if (!stand_in.defined()) {
    return arguments;
  }
  py::list replaced(arguments);
  replaced[kOutputs] = py::make_tuple(stand_in);
  return py::tuple(replaced);
}

// A pass that failed leaves its remaining tasks, and the activations that they hold, in this thread's queue.
// The next pass drops them, so a program that recovers from running out of memory needs one now.
void drop_unfinished_tasks() {
  const py::gil_scoped_release unlocked;
  const c10::InferenceMode ordinary_tensors(false);
  const CleanDispatch dispatch;
  const at::Tensor leaf = at::zeros({}, at::kFloat).requires_grad_();
  autograd::grad({leaf}, {leaf}, {leaf});
}

using c10::impl::TorchDispatchModeTLS;

// For its lifetime, replaces the switch (see base/policy.h) by the mode that it currently selects, if any.
// Autograd's threads copy the mode stack, and cannot tell which asyncio task or generator started their pass.
class ResolvedSwitch {
 public:
  ResolvedSwitch();
  ~ResolvedSwitch();

 private:
  std::optional<c10::impl::TorchDispatchModeTLS> original_;
};

ResolvedSwitch::ResolvedSwitch() {
  const Policy* found = active_policy();
  if (!found || !found->choose) {
    return;
  }
  const Policy* chosen = chosen_policy(*found);
  original_ = TorchDispatchModeTLS::get_state();
  std::vector<std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>> above;
  for (auto top = TorchDispatchModeTLS::pop_stack(); policy_of(top->ptr(&top->pyinterpreter())) != found;
       top = TorchDispatchModeTLS::pop_stack()) {
    above.push_back(top);
  }
  if (chosen != found) {
    above.push_back(chosen->mode);
  }
  std::for_each(above.rbegin(), above.rend(), TorchDispatchModeTLS::push_non_infra_mode_onto_stack);
}

ResolvedSwitch::~ResolvedSwitch() {
  if (original_) {
    if (!active_policy()) {
      distrust_earlier_nodes();
    }
    TorchDispatchModeTLS::set_state(std::move(*original_));
  }
}

py::object run_engine(const py::function& engine, const py::args& arguments, const py::kwargs& keywords) {
  const ResolvedSwitch resolved;
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool is_nested = autograd::get_current_graph_task_id() >= 0;
  // Compiled autograd turns multithreading off, so it too gets the graph as it is.
  std::optional<BackwardGraph> graph =
      is_nested || !state.get_multithreading_enabled() ? std::nullopt : graph_to_run_here(arguments);
  if (!graph) {
    return engine(*arguments, **keywords);
  }
  state.set_multithreading_enabled(false);
  const auto reenable = c10::make_scope_exit([&] { state.set_multithreading_enabled(true); });
  try {
    return engine(*with_serial_pass(arguments, keywords, std::move(*graph)), **keywords);
  } catch (const py::error_already_set&) {
    drop_unfinished_tasks();
    throw;
  }
}

} // namespace

bool is_built_in(const autograd::Node& node) {
  constexpr std::string_view kGeneratedNamespace = "N5torch8autograd9generated";
  const std::type_info& type = typeid(node);
  if (is_serial_pass(node) || is_linear_backward(node) ||
      std::string_view(type.name()).starts_with(kGeneratedNamespace)) {
    return true;
  }
  if (type == typeid(autograd::CopySlices)) {
    const auto& written = static_cast<const autograd::CopySlices&>(node).fn;
    return written && is_built_in(*written);
  }
  return type == typeid(autograd::CopyBackwards);
}

bool has_hooks(autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() || !node.tensor_pre_hooks().empty() ||
      node.tensor_post_acc_grad_hooks();
}

void distrust_earlier_nodes() {
  first_trusted_node = at::sequence_number::peek();
}

py::object run_backward(const py::function& engine, const py::args& arguments, const py::kwargs& keywords) {
  process.backward_passes += autograd::get_current_graph_task_id() < 0;
  py::object gradients = run_engine(engine, arguments, keywords);
  // A program catches running out of memory around this call, and a native optimizer may write the weights
  // next through addresses that it has kept.
  if (autograd::get_current_graph_task_id() < 0) {
    drain_queues("a backward pass ended");
  }
  return gradients;
}

} // namespace eagerlayout
