// The extension's Python bindings. eagerlayout/native/interface.py gives their types.
#include "torch_headers.h"

#include <torch/csrc/PyInterpreter.h>

#include "backward.h"
#include "constants.h"
#include "convolution.h"
#include "flush.h"
#include "front.h"
#include "ordering.h"
#include "overlap.h"
#include "plan.h"
#include "policy.h"
#include "refresh.h"
#include "skip.h"
#include "streams.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

c10::OperatorHandle find_op(const std::pair<std::string, std::string>& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.first.c_str(), name.second.c_str());
}

c10::IValue to_ivalue(py::handle value) {
  if (value.is_none()) {
    return {};
  }
  if (py::isinstance<py::bool_>(value)) {
    return value.cast<bool>();
  }
  if (py::isinstance<py::int_>(value)) {
    return value.cast<int64_t>();
  }
  if (py::isinstance<py::float_>(value)) {
    return value.cast<double>();
  }
  if (py::isinstance<py::str>(value)) {
    return value.cast<std::string>();
  }
  if (py::isinstance<py::tuple>(value)) {
    return value.cast<std::vector<int64_t>>();
  }
  return value.cast<ScalarType>();
}

const Primitive* make_primitive(
    int64_t id,
    const std::pair<std::string, std::string>& op,
    const std::optional<std::pair<std::string, std::string>>& in_place,
    const std::vector<std::tuple<int, int, py::object>>& arguments,
    ScalarType dtype,
    const std::vector<ScalarType>& scalar_types,
    uint32_t affine_inputs,
    const std::vector<int>& addends,
    int role,
    int result) {
  using Source = Primitive::Argument::Source;
  std::vector<Primitive::Argument> parsed;
  for (const auto& [source, index, value] : arguments) {
    parsed.push_back({static_cast<Source>(source), index});
    if (parsed.back().source == Source::HostTensor) {
      parsed.back().dtype = value.cast<ScalarType>();
    } else {
      parsed.back().value = to_ivalue(value);
    }
  }
  return new Primitive{
      id,
      find_op(op),
      in_place ? std::optional(find_op(*in_place)) : std::nullopt,
      std::move(parsed),
      dtype,
      scalar_types,
      affine_inputs,
      addends,
      static_cast<Primitive::Role>(role),
      result};
}

void start(py::object package, py::object set_eval_frame, const py::object& values) {
  immortal<Host>() = {std::move(package), std::move(set_eval_frame)};
#define EAGERLAYOUT_LIMIT(name) limits.name = values.attr(#name).cast<int64_t>()
  EAGERLAYOUT_LIMIT(chain_depth);
  EAGERLAYOUT_LIMIT(kernel_values);
  EAGERLAYOUT_LIMIT(kernel_operands);
  EAGERLAYOUT_LIMIT(fused_slices);
  EAGERLAYOUT_LIMIT(pinned_bytes);
  EAGERLAYOUT_LIMIT(young_ops);
  EAGERLAYOUT_LIMIT(sweep_ops);
  EAGERLAYOUT_LIMIT(decisions_per_op);
  EAGERLAYOUT_LIMIT(plans);
  EAGERLAYOUT_LIMIT(exact_shapes);
  EAGERLAYOUT_LIMIT(constant_bytes);
  EAGERLAYOUT_LIMIT(spare_bytes);
  EAGERLAYOUT_LIMIT(split_rows_below);
  EAGERLAYOUT_LIMIT(split_row_length);
  EAGERLAYOUT_LIMIT(split_columns_below);
  EAGERLAYOUT_LIMIT(split_column_length);
  EAGERLAYOUT_LIMIT(tile_extent);
  EAGERLAYOUT_LIMIT(held_row_length);
  EAGERLAYOUT_LIMIT(summed_row_elements);
  EAGERLAYOUT_LIMIT(waiting_ops);
  EAGERLAYOUT_LIMIT(padded_matmul_extent);
#undef EAGERLAYOUT_LIMIT
  intercept_device_guard();
}

py::dict read_counters(bool reset) {
  py::dict values;
#define EAGERLAYOUT_COUNTER(name) values[#name] = reset ? counters.name.exchange(0) : counters.name.load()
  EAGERLAYOUT_COUNTER(hidden_convs);
  EAGERLAYOUT_COUNTER(restores);
  EAGERLAYOUT_COUNTER(fused_ops);
  EAGERLAYOUT_COUNTER(launches);
  EAGERLAYOUT_COUNTER(replays);
  EAGERLAYOUT_COUNTER(plans_built);
  EAGERLAYOUT_COUNTER(folds);
  EAGERLAYOUT_COUNTER(python_calls);
#undef EAGERLAYOUT_COUNTER
  return values;
}

const char* state_of(const at::Tensor& tensor) {
  Lock lock;
  return !cell_of(tensor)  ? "plain"
      : is_pending(tensor) ? "pending"
      : is_hidden(tensor)  ? "hidden"
                           : "stored";
}

// The tensor's value as the runtime would compute it now, with the tensor left as it is.
at::Tensor peek(const at::Tensor& tensor) {
  const Lock lock;
  lock.make_exclusive();
  const Cell* cell = cell_of(tensor);
  if (!cell) {
    return tensor;
  }
  const NodePtr copy = GraphCopier().copy(*cell->node);
  const at::Tensor base = read_node_as(copy, cell->strides, *cell->policy);
  const int64_t offset = base.storage_offset() + tensor.storage_offset();
  return make_tensor(base.storage(), tensor.scalar_type(), {tensor.sizes(), tensor.strides()}, offset);
}

Address address_use(bool is_kept) {
  return is_kept ? Address::Kept : Address::Transient;
}

void before_tensor_address(const at::Tensor& tensor, bool is_kept) {
  before_raw_address(tensor, address_use(is_kept));
}

void before_storage_address(uintptr_t impl, bool is_kept) {
  const c10::Storage storage(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(reinterpret_cast<c10::StorageImpl*>(impl)));
  before_raw_address(storage, address_use(is_kept));
}

void before_graph_replay() {
  before_synchronisation();
  const Lock lock;
  wait_for_deferred_work();
}

// The program can now launch the graph unseen, and nothing says which memory it writes.
void before_graph_handle() {
  {
    const Lock lock;
    restore_all("a CUDA graph's handle was taken");
    expose_gpu_memory();
  }
  finish_owed_waits();
}

// Torch's bindings for the stack take as long as several small ops.
void push_mode(py::handle mode) {
  const Policy* policy = policy_of(mode.ptr());
  TORCH_INTERNAL_ASSERT(policy);
  distrust_earlier_nodes();
  c10::impl::TorchDispatchModeTLS::push_non_infra_mode_onto_stack(policy->mode);
}

bool pop_mode() {
  return only_our_mode() && c10::impl::TorchDispatchModeTLS::pop_stack();
}

void end_block() {
  flush("the block was left");
  end_forward_pass();
  sweep(Sweep::Quick);
}

// Raises torch's own exception types.
template <class Function>
auto checked(Function function) {
  return torch::wrap_pybind_function(function);
}

} // namespace

PYBIND11_MODULE(_eagerlayout_native, module) {
  py::class_<Primitive, std::unique_ptr<Primitive, py::nodelete>>(module, "Primitive", py::module_local());
  py::class_<Kernel, std::unique_ptr<Kernel, py::nodelete>>(module, "Kernel", py::module_local())
      .def(
          py::init<
              std::string,
              std::string,
              py::object,
              int,
              int,
              int,
              int64_t,
              int64_t,
              int64_t,
              bool,
              int64_t,
              int64_t>());
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", py::module_local())
      .def_readonly("key", &Plan::key)
      .def_readonly("device", &Plan::device)
      .def("install", [](Plan& plan, const Kernel* kernel) {
        plan.kernel = kernel;
        plan.settled = true;
      });

  module.def("start", &start);
  module.def("make_primitive", &make_primitive, py::return_value_policy::reference);
  module.def(
      "add_policy",
      [](py::object mode,
         py::object rules,
         bool force,
         bool compiles_cpu,
         bool compiles_cuda,
         bool interprets,
         py::handle exact_mode) {
        auto held =
            std::make_shared<c10::impl::PyObject_TorchDispatchMode>(mode.release().ptr(), getPyInterpreter());
        register_policy(new Policy{
            std::move(held),
            std::move(rules),
            force,
            compiles_cpu,
            compiles_cuda,
            interprets,
            policy_of(exact_mode.ptr())});
      });
  bind_overlap(module);
  bind_skip(module);
  module.def("push_mode", &push_mode);
  module.def("pop_mode", &pop_mode);
  module.def("end_block", checked(&end_block));
  module.def("front_all_ops", checked(&front_all_ops));
  module.def("backend_name", [](int backend) {
    return backend_name(static_cast<at::native::ConvBackend>(backend));
  });
  module.def("forget_rules", &forget_rules);

  module.def("wait_for_queued_plans", [](int milliseconds) {
    wait_without_gil([&] { wait_for_queued_plans(std::chrono::milliseconds(milliseconds)); });
  });
  module.def("take_queued_plans", &take_queued_plans);

  module.def("flush", checked([](const std::string& reason) { flush(reason.c_str()); }));
  module.def("sweep", checked([] { sweep(Sweep::Thorough); }));
  // Not Python, in which a Ctrl-C that lands during a collection would be raised and swallowed.
  module.def("on_collection", [](const std::string& phase, const py::dict& info) {
    if (phase == "stop" && info["generation"].cast<int>() > 0) {
      sweep(Sweep::Thorough);
    }
  });
  module.def("expose", checked([](const at::Tensor& tensor, const std::string& reason) {
               expose(tensor, reason.c_str());
             }));
  module.def("before_tensor_address", checked(&before_tensor_address));
  module.def("before_storage_address", checked(&before_storage_address));
  module.def("before_synchronisation", checked(&before_synchronisation));
  module.def("before_side_stream", checked(&before_side_stream));
  module.def("before_graph_replay", checked(&before_graph_replay));
  module.def("before_graph_handle", checked(&before_graph_handle));
  module.def("end_forward_pass", &end_forward_pass);
  module.def("suspend", checked([](const std::string& reason) { suspend(reason.c_str()); }));
  module.def("resume", &resume);
  module.def("flush_all_threads", checked([](const std::string& reason) {
               // A finalizer or an import may run in the middle of the runtime's own work.
               if (!Lock::held() && !in_forked_child()) {
                 flush(reason.c_str(), Whose::AllThreads);
               }
             }));
  module.def("note_kernels_may_have_changed", [] { kernels_may_have_changed = true; });
  module.def("distrust_earlier_nodes", &distrust_earlier_nodes);
  module.def("run_backward", &run_backward);

  module.def("counters", &read_counters);
  module.def("count_listed_as_pending", [] {
    const Lock lock;
    int64_t count = 0;
    for (const Cell* cell = cells.pending; cell; cell = cell->older) {
      ++count;
    }
    return count;
  });
  module.def("arena_bytes", &Arena::bytes_taken);
  module.def("count_python_call", [] { ++counters.python_calls; });
  module.def("set_reporting", [](bool on) { reporting = on; });
  module.def("set_verifying", [](bool on) { verifying = on; });
  module.def("set_inside_check", [](bool on) { return std::exchange(inside_check, on); });
  module.def("state_of", checked(&state_of));
  module.def("peek", checked(&peek));
}

} // namespace eagerlayout
