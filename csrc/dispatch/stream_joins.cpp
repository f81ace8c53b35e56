#include "dispatch/stream_joins.h"

#include <torch/csrc/autograd/graph_task.h>

#include "base/state.h"
#include "base/tensors.h"
#include "device/streams.h"
#include "dispatch/ordering.h"
#include "ir/stream_sharing.h"
#include "ir/write_barrier.h"
#include "tensor/flush.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

void join_arguments(const Call& call) {
  const Lock lock;
  finish_joins();
  if (call.count == 2 && call.argument(1).isStream() && call.op.schema().name() == "aten::record_stream") {
    const c10::Stream stream = call.argument(1).toStream();
    if (call.all_ordinary && !call.tensors.empty() && stream.device().is_cuda() &&
        (stream.id() == 0 || is_pooled(stream))) {
      const at::Tensor& tensor = *call.tensors[0];
      const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
      constexpr char kReason[] = "the op needs its arguments in memory";
      has_lazy_storage(tensor) ? escape(tensor, kReason)
                               : release(storage, kReason, /*may_be_written=*/false);
      note_recorded(storage, Lane::of(stream));
    }
    return;
  }
  const Lane* own = call.device.is_cuda() ? &Lane::current(call.device) : nullptr;
  own = own && is_current(*own) ? own : nullptr;
  for (size_t index = 0; index < call.count; ++index) {
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda() || !is_ordinary(tensor)) {
        return;
      }
      if (LazyStorage* lazy = peek_lazy_storage(tensor);
          lazy && &lazy->node->lane != own && !is_current(lazy->node->lane)) {
        lazy->materialise("it was used on another stream");
      }
      if (!has_lazy_storage(tensor)) {
        join_other_streams(tensor.unsafeGetTensorImpl()->unsafe_storage(), [&] {
          return is_written(call.op.schema().arguments()[index]);
        });
      }
    });
  }
}

} // namespace

void leave_streams(const Call& call) {
  if (!process.uses_side_streams.load(std::memory_order_relaxed)) {
    return;
  }
  const Lock lock;
  finish_joins();
  for (size_t index = call.base; index < call.stack.size() && !call.op.schema().is_mutable(); ++index) {
    for_each_tensor(call.stack[index], [](const at::Tensor& result) {
      if (!result.is_cuda() || has_lazy_storage(result) || !is_ordinary(result)) {
        return;
      }
      const c10::Storage& storage = result.unsafeGetTensorImpl()->unsafe_storage();
      if (Lane& lane = Lane::current(result.device()); !lane.is_default() && storage.use_count() == 1) {
        note_allocated(storage, lane);
      }
    });
  }
}

void join_own_lanes(const char* reason) {
  const Lock lock;
  flush(reason);
  Lane::for_each([](Lane& lane) {
    if (lane.device().is_cuda() && is_own_lane(lane)) {
      follow(latest_mark(lane));
    }
  });
}

bool join_streams(const Call& call) {
  bool has_lanes = true;
  const auto enter = [&](c10::Device device) {
    Lane* lane = lane_for_ops(device);
    has_lanes &= lane != nullptr;
    if (!lane || !lane->is_default()) {
      before_side_stream();
    }
    // Autograd's threads work for whichever thread started the pass.
    if (lane && process.uses_side_streams.load(std::memory_order_relaxed) &&
        torch::autograd::get_current_graph_task_id() < 0) {
      lane->thread.store(this_thread(), std::memory_order_relaxed);
    }
  };
  if (call.several_gpus || !call.all_ordinary) {
    for (const at::Tensor* tensor : call.tensors) {
      tensor->is_cuda() ? enter(tensor->device()) : void();
    }
  } else if (call.device.is_cuda()) {
    enter(call.device);
  }
  // A factory or a transfer may be given memory that deferred work has freed, but is still reading.
  bool is_foreign = !has_lanes;
  for (size_t index = 0; index < call.count; ++index) {
    const c10::IValue& argument = call.argument(index);
    is_foreign |= argument.isDevice() && names_foreign_stream(argument.toDevice());
  }
  if (is_foreign) {
    join_own_lanes("an op ran on another library's stream");
  }
  if (process.uses_side_streams.load(std::memory_order_relaxed) &&
      (call.device.is_cuda() || !call.all_ordinary)) {
    join_arguments(call);
  }
  return has_lanes;
}

} // namespace eagerlayout
