// Queues calls into ATen and other libraries for the launch thread. Each exact signature has a PreparedCall,
// and the program waits for its first run. Needs the Lock.
#pragma once

#include "base/key_map.h"
#include "base/policy.h"
#include "device/queue.h"
#include "device/streams.h"
#include "ir/operand.h"

namespace eagerlayout {

// A buffer or, if that is not set, any other value.
struct CallResult {
  Operand buffer;
  c10::IValue constant = {};
};
using CallResults = c10::SmallVector<CallResult, 4>;
using Tensors = c10::ArrayRef<at::Tensor>;

// Binds a call to tensors that stand for its operands. A missing operand's tensor is undefined.
using MakeRoutine = c10::function_ref<PreparedCall::Routine(Tensors)>;

// Whether a call draws random numbers, which it must take from private_generator().
enum class Seeded { No, Yes };

// `key` must tell apart any two routines that differ. The operands' geometry and the global flags are added
// to it here. Returns nothing, with no effect, if the calling thread must make the call itself.
std::optional<CallResults> queue_call(
    Key& key,
    c10::ArrayRef<Operand> operands,
    MakeRoutine make_routine,
    c10::Device device,
    const Policy& policy,
    Seeded seeded);

// One of our own calls: `function` takes a tensor for each operand, and returns a PreparedCall::Values of
// tensors. It may be kept and run on the launch thread, so it must own all that it captures, and no node.
template <class Function>
struct OwnCall {
  // Tells the call from others of the same `Function` type.
  Key key;
  c10::ArrayRef<Operand> operands;
  Function function;

  std::optional<CallResults> queue(c10::Device device, const Policy& policy, Seeded seeded = Seeded::No) {
    key.push_back(reinterpret_cast<int64_t>(&typeid(Function)));
    const auto bind = [&](Tensors tensors) -> PreparedCall::Routine {
      return [function = function, tensors = tensors.vec()] { return function(tensors); };
    };
    return queue_call(key, operands, bind, device, policy, seeded);
  }
};
template <class Function>
OwnCall(Key, c10::ArrayRef<Operand>, Function) -> OwnCall<Function>;

// For a call that the calling thread makes.
c10::SmallVector<at::Tensor, 4> to_tensors(c10::ArrayRef<Operand> operands);
CallResults to_results(PreparedCall::Values values);

// Queues the call, or else makes it. `bytes` is as for LibraryCall. Needs a QueueScope.
template <class Function>
CallResults
call_library(OwnCall<Function> call, c10::Device device, const Policy& policy, int64_t bytes = 0) {
  if (std::optional<CallResults> results = call.queue(device, policy)) {
    return std::move(*results);
  }
  const auto tensors = to_tensors(call.operands);
  const NoBenchmarksInCapture untimed(device);
  return to_results(Queue::of(device).issue(LibraryCall{[&] { return call.function(tensors); }, bytes}));
}

} // namespace eagerlayout
