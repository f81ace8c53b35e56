// Runs lowerings. A lowering (a decomposition into primitives) implements one op for one structure of
// arguments, as a straight line of steps that test guards, build nodes and make the results.
// eagerlayout/lowering/trace.py records lowerings and documents each step.
#pragma once

#include "base/policy.h"
#include "ops/call.h"

namespace eagerlayout {

// clang-format off
#define EAGERLAYOUT_STEPS(_)                                                                                \
  _(Literal) _(Argument) _(Item) _(HostValue) _(Size) _(Stride) _(Numel) _(NeedsGrad) _(IsDeterministic)    \
  _(IsCaptured)                                                                                             \
  _(Add) _(Subtract) _(Multiply) _(Divide) _(FloorDivide) _(Equal) _(Less) _(LessEqual) _(And) _(Or) _(Not) \
  _(IsHidden) _(IsPending) _(IsFoldable) _(IsLazy) _(IsRebindable) _(CanDeferWrite) _(IsDense)              \
  _(IsContiguous) _(IsChannelsLast) _(IsAligned) _(Broadcast) _(BroadcastTo) _(Separate) _(Disjoint)        \
  _(InRange) _(Require)                                                                                     \
  _(Value) _(Weight) _(Apply) _(Reduce) _(Reshape) _(View) _(Concat) _(Gather) _(Constant) _(Iota)          \
  _(WordAt)                                                                                                 \
  _(Escape) _(Evaluate) _(StoreChannelsLast) _(PrepareToAssign) _(Assign) _(Scatter) _(ReserveDraws)        \
  _(ReserveGraphDraws) _(Assert)                                                                            \
  _(Return) _(ReturnArgument) _(ReturnNothing) _(ReturnEmpty)
// clang-format on

struct Step {
#define EAGERLAYOUT_ENUMERATOR(name) name,
  enum class Op { EAGERLAYOUT_STEPS(EAGERLAYOUT_ENUMERATOR) };
#undef EAGERLAYOUT_ENUMERATOR

  Op op;
  // The register that takes the result.
  int64_t target;
  c10::SmallVector<int64_t, 6> operands;
  // Node registers that no later step reads. Emptying them keeps the values from counting as live.
  c10::SmallVector<int64_t, 3> last_uses;
  Number literal;
  const Primitive* primitive = nullptr;
  ScalarType dtype = ScalarType::Undefined;
  // What to report if this guard or assertion fails. Null for a guard that only chooses between an op's
  // lowerings.
  const char* reason = nullptr;
};

class Lowering {
 public:
  // Needs the GIL.
  explicit Lowering(py::handle steps);

  // These need an OpScope. run() returns false, with nothing done, if a guard fails. Otherwise it appends to
  // `results`, and settle_borrowed_inputs() must follow.
  bool run(const Call& call, const Policy& policy, c10::SmallVectorImpl<at::Tensor>& results) const;
  // The first guard that fails, if any. Does nothing else.
  const Step* objection(const Call& call, const Policy& policy) const;

 private:
  std::vector<Step> steps_;
  size_t registers_ = 0;
};

} // namespace eagerlayout
