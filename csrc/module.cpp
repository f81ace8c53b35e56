// The extension's Python bindings. eagerlayout/native/interface.py gives their types.
#include <torch/csrc/PyInterpreter.h>

#include "base/extensions.h"
#include "base/report.h"
#include "base/state.h"
#include "base/tensors.h"
#include "base/turns.h"
#include "device/cpu_kernel.h"
#include "device/cuda_driver.h"
#include "device/kernel.h"
#include "device/kernel_cache.h"
#include "device/profiler.h"
#include "device/streams.h"
#include "dispatch/backward_thread.h"
#include "dispatch/capture.h"
#include "dispatch/fast_paths.h"
#include "dispatch/interceptor.h"
#include "dispatch/op_guards.h"
#include "dispatch/ordering.h"
#include "dispatch/recomputation.h"
#include "dispatch/skip.h"
#include "dispatch/uncovered.h"
#include "eval/evaluate.h"
#include "eval/weight_refresh.h"
#include "ir/loans.h"
#include "ir/node.h"
#include "ir/write_barrier.h"
#include "ops/conv/strategy.h"
#include "tensor/flush.h"
#include "tensor/lazy_tensor.h"
#include "tensor/memory_pressure.h"
#include "tensor/operands.h"
#include "tensor/pending_values.h"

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
    const std::optional<std::pair<std::string, std::string>>& out,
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
      out ? std::optional(find_op(*out)) : std::nullopt,
      std::move(parsed),
      dtype,
      scalar_types,
      affine_inputs,
      addends,
      static_cast<Primitive::Role>(role),
      result};
}

Tiling read_tiling(py::handle values) {
#define EAGERLAYOUT_ENTRY(name) values.attr(#name).cast<int64_t>(),
  return {EAGERLAYOUT_TILING(EAGERLAYOUT_ENTRY)};
#undef EAGERLAYOUT_ENTRY
}

void start(py::object package, py::object set_eval_frame, py::handle values, py::handle gpu, py::handle cpu) {
  immortal<Host>() = {std::move(package), std::move(set_eval_frame)};
#define EAGERLAYOUT_LIMIT(name) limits.name = values.attr(#name).cast<int64_t>();
  EAGERLAYOUT_LIMITS(EAGERLAYOUT_LIMIT)
#undef EAGERLAYOUT_LIMIT
  gpu_tiling = read_tiling(gpu);
  cpu_tiling = read_tiling(cpu);
  trust_library_of(reinterpret_cast<const void*>(&start));
  intercept_device_guard();
}

void register_kernels() {
  // Under the GIL.
  static bool is_first = true;
  if (std::exchange(is_first, false)) {
    register_fast_paths();
    register_op_guards();
  }
  intercept_all_ops();
}

py::dict read_counters(bool reset) {
  py::dict values;
#define EAGERLAYOUT_COUNTER(name) values[#name] = reset ? counters.name.exchange(0) : counters.name.load();
  EAGERLAYOUT_COUNTERS(EAGERLAYOUT_COUNTER)
#undef EAGERLAYOUT_COUNTER
  return values;
}

const char* state_of(const at::Tensor& tensor) {
  Lock lock;
  return is_pending(tensor)      ? "pending"
      : !lazy_storage_of(tensor) ? "plain"
      : is_hidden(tensor)        ? "hidden"
                                 : "stored";
}

// The tensor's value as the runtime would compute it now, with the tensor left as it is.
at::Tensor peek(const at::Tensor& tensor) {
  const Lock lock;
  lock.make_exclusive();
  const LazyStorage* lazy = lazy_storage_of(tensor);
  if (!lazy) {
    return tensor;
  }
  const NodePtr copy = GraphCopier().copy(*lazy->node);
  const at::Tensor base = to_tensor(read_node_as(copy, lazy->strides, *lazy->policy));
  const int64_t offset = base.storage_offset() + tensor.storage_offset();
  return make_tensor(base.storage(), tensor.scalar_type(), {tensor.sizes(), tensor.strides()}, offset);
}

// For tests: a reference to a lazy tensor's node that is not a use. Calling it computes the node's value.
py::cpp_function reference_to(const at::Tensor& tensor) {
  const Lock lock;
  const LazyStorage* lazy = lazy_storage_of(tensor);
  TORCH_CHECK(lazy, "eagerlayout: the tensor is not lazy");
  const std::shared_ptr<NodePtr> node(new NodePtr(lazy->node), [](NodePtr* dropped) {
    const Lock lock;
    delete dropped;
  });
  return py::cpp_function([node, policy = lazy->policy] {
    const Lock lock;
    return to_tensor(read_node_as(*node, row_major_strides((*node)->sizes), *policy));
  });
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

c10::Stream cuda_stream(int64_t id, c10::DeviceIndex device) {
  return c10::Stream::unpack3(id, device, c10::kCUDA);
}

py::capsule end_capture_for_python(CaptureId id) {
  using Storages = std::vector<c10::Storage>;
  return py::capsule(new Storages(end_capture(id)), [](void* kept) { delete static_cast<Storages*>(kept); });
}

std::vector<uint32_t> launch_thread_ids() {
  std::vector<uint32_t> ids;
  Queue::for_each([&](Queue& queue) { std::ranges::copy(queue.thread_ids(), std::back_inserter(ids)); });
  return ids;
}

// Torch's own Python bindings for the mode stack take as long as several small ops.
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
  end_turn();
  end_forward_pass();
  sweep(Sweep::Quick);
}

// Translates C++ errors into torch's own Python exception types.
template <class Function>
auto checked(Function function) {
  return torch::wrap_pybind_function(function);
}

} // namespace

PYBIND11_MODULE(_eagerlayout_native, module) {
  py::class_<Primitive, std::unique_ptr<Primitive, py::nodelete>>(module, "Primitive", py::module_local());
  py::class_<Kernel, std::unique_ptr<Kernel, py::nodelete>>(module, "Kernel", py::module_local())
      .def(py::init([](const py::kwargs& fields) {
        const auto integer = [&](const char* name) { return fields[name].cast<int>(); };
        return new Kernel{
            .name = fields["name"].cast<std::string>(),
            .cubin = fields["cubin"].cast<std::string>(),
            .interpreter = fields["interpreter"],
            .warps = integer("warps"),
            .shared_bytes = integer("shared_bytes"),
            .extra_pointers = integer("extra_pointers"),
            .x_block = integer("x_block"),
            .r_block = integer("r_block"),
            .programs_per_multiprocessor = integer("programs_per_multiprocessor"),
            .sums_rows = fields["sums_rows"].cast<bool>(),
            .partials = integer("partials"),
            .reads_table = fields["reads_table"].cast<bool>(),
            .ops = integer("ops"),
            .parameters = integer("parameters")};
      }));
  py::class_<KernelSlot, std::shared_ptr<KernelSlot>>(module, "KernelSlot", py::module_local())
      .def_readonly("key", &KernelSlot::key)
      .def_readonly("device", &KernelSlot::device)
      .def_property_readonly("backend", [](const KernelSlot& slot) { return static_cast<int>(slot.backend); })
      .def("install", [](KernelSlot& slot, const Kernel* kernel) {
        slot.kernel = kernel;
        slot.is_final = true;
      });

  module.def("start", &start);
  module.def("make_primitive", &make_primitive, py::return_value_policy::reference);
  module.def(
      "add_policy",
      [](py::object mode,
         py::object rules,
         bool force,
         int cpu_backend,
         int cuda_backend,
         bool has_launch_thread,
         py::handle exact_mode) {
        auto held =
            std::make_shared<c10::impl::PyObject_TorchDispatchMode>(mode.release().ptr(), getPyInterpreter());
        register_policy(new Policy{
            std::move(held),
            std::move(rules),
            force,
            static_cast<Backend>(cpu_backend),
            static_cast<Backend>(cuda_backend),
            has_launch_thread,
            policy_of(exact_mode.ptr())});
      });
  module.def("make_switch", [](py::handle mode, py::object choose) {
    policy_of(mode.ptr())->choose = std::move(choose);
  });
  module.def("forget_choices", &forget_choices);
  module.def("in_generator", [] { return PyThreadState_Get()->exc_info->previous_item != nullptr; });
  module.def("skip_op", checked(&skip_op));
  module.def("push_mode", &push_mode);
  module.def("pop_mode", &pop_mode);
  module.def("end_block", checked(&end_block));
  module.def("register_kernels", checked(&register_kernels));
  module.def("backend_name", [](int backend) {
    return backend_name(static_cast<at::native::ConvBackend>(backend));
  });
  module.def("forget_rules", &forget_rules);

  module.def("wait_for_queued_slots", [](int milliseconds) {
    wait_without_gil([&] { wait_for_queued_slots(std::chrono::milliseconds(milliseconds)); });
  });
  module.def("take_queued_slots", &take_queued_slots);
  module.def("load_cpu_kernel", &load_cpu_kernel, py::return_value_policy::reference);

  module.def("flush", checked([](const std::string& reason) { flush(reason.c_str()); }));
  module.def("drain", checked([](const std::string& reason) {
               if (!Lock::held()) {
                 drain_queues(reason.c_str());
               }
             }));
  module.def("has_launch_threads", [] { return process.has_launch_threads.load(); });
  module.def("launch_thread_ids", &launch_thread_ids);
  module.def("begin_profile", [](uintptr_t push, uintptr_t pop) {
    const Lock lock;
    begin_profile(reinterpret_cast<PushId>(push), reinterpret_cast<PopId>(pop));
  });
  module.def("end_profile", [] {
    const Lock lock;
    end_profile();
  });
  module.def("set_launches_inline", [](bool on) { process.launches_inline = on; });
  module.def("test_launch_thread", [](bool on_cpu, int64_t delay) {
    process.queues_on_cpu = on_cpu;
    launch_delay_microseconds = delay;
  });
  module.def("sweep", checked([] { sweep(Sweep::Thorough); }));
  // This gc callback is in C++ because a Python one would raise, and swallow, a Ctrl-C that lands during a
  // collection.
  module.def("on_collection", [](const std::string& phase, const py::dict& info) {
    if (phase == "stop" && info["generation"].cast<int>() > 0) {
      sweep(Sweep::Thorough);
    }
  });
  module.def("escape", checked([](const at::Tensor& tensor, const std::string& reason) {
               escape(tensor, reason.c_str());
             }));
  module.def("before_tensor_address", checked(&before_tensor_address));
  module.def("before_storage_address", checked(&before_storage_address));
  module.def("before_synchronisation", checked([](int64_t stream, c10::DeviceIndex device, bool host_waits) {
               before_synchronisation(cuda_stream(stream, device));
               host_waits ? report_synchronise_call() : void();
             }));
  module.def("before_device_synchronisation", checked([] {
               before_device_synchronisation();
               report_synchronise_call();
             }));
  module.def("before_stream_waits", checked([](int64_t stream, c10::DeviceIndex device) {
               before_stream_waits(cuda_stream(stream, device));
             }));
  module.def("set_shared", checked([](int64_t stream, c10::DeviceIndex device, bool is_shared) {
               set_shared(cuda_stream(stream, device), is_shared);
             }));
  module.def("before_capture", checked(&before_capture));
  module.def("begin_capture", checked(&begin_capture));
  module.def("end_capture", checked(&end_capture_for_python));
  module.def("before_side_stream", checked(&before_side_stream));
  module.def("before_replay", checked(&before_replay));
  module.def("before_graph_handle", checked(&before_graph_handle));
  module.def("before_dlpack_table", checked([] {
               note_dlpack_table_taken();
               drain_queues("native code took an address");
             }));
  module.def("trust_libraries_in", &trust_libraries_in);
  module.def("end_forward_pass", &end_forward_pass);
  module.def("suspend", checked([](const std::string& reason) { suspend(reason.c_str()); }));
  module.def("resume", &resume);
  module.def("flush_all_threads", checked([](const std::string& reason) {
               // A finalizer or an import may run in the middle of the runtime's own work.
               if (!Lock::held() && !in_forked_child()) {
                 flush(reason.c_str(), any_lane, Whose::AllThreads);
               }
             }));
  module.def("note_kernels_may_have_changed", [] { process.kernels_may_have_changed = true; });
  module.def("distrust_earlier_nodes", &distrust_earlier_nodes);
  module.def("set_masked_forwards", &set_masked_forwards);
  module.def("run_backward", checked(&run_backward));

  module.def("counters", &read_counters);
  module.def("count_listed_as_pending", [] {
    const Lock lock;
    int64_t count = 0;
    for (const LazyStorage* lazy = lazy_storages.pending; lazy; lazy = lazy->older) {
      ++count;
    }
    return count;
  });
  module.def("arena_bytes", &Arena::bytes_taken);
  module.def("count_python_call", [] { ++counters.python_calls; });
  module.def("set_reporting", [](bool on) {
    watch_uncovered_ops(on);
    process.reporting = on;
  });
  module.def("report_uncovered_ops", checked(&report_uncovered_ops));
  module.def("set_verifying", [](bool on) { process.verifying = on; });
  module.def("set_inside_check", [](bool on) { return std::exchange(thread_state.inside_check, on); });
  module.def("state_of", checked(&state_of));
  module.def("reference_to", checked(&reference_to));
  module.def("peek", checked(&peek));
}

} // namespace eagerlayout
