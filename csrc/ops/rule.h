// What Python has decided about one op under one policy.
#pragma once

#include "base/key_map.h"
#include "base/policy.h"

namespace eagerlayout {

struct Decision;

// Mirrors eagerlayout.ops.classify.Rule, which describes each kind. Never freed.
struct Rule {
  enum class Kind {
    Opaque,
    Composite,
    Metadata,
    View,
    Detach,
    Reads,
    Convolution,
    ConvolutionBackward,
    Matmul,
    Foreach
  };
  enum class Constraint { Eager, Follows, ChannelsLast, Dense, Contiguous };
  // Whether the launch thread may run the op: see eagerlayout/ops/queued.py.
  enum class Queues { Never, AsItIs, WithAGenerator, AsDropout };
  // Whether the host waits for the GPU in the op.
  enum class Waits { Never, Always, InBlockingTransfer, WithAMask };
  // The other ops that may take the op's place: see dispatch/decompositions.h.
  enum class Decomposition { None, PaddedBmm, Unscale };

  // Whether the op computes its results from its arguments' data, in a way that we know.
  bool computes() const {
    const Kind now = kind;
    return now == Kind::Reads || now == Kind::Convolution || now == Kind::ConvolutionBackward ||
        now == Kind::Matmul || now == Kind::Foreach;
  }

  const Policy* policy;
  int64_t generation;
  // Becomes Opaque if the op turns out to return an alias that its schema does not declare.
  mutable std::atomic<Kind> kind;
  Constraint constraint;
  Waits waits;
  // Bit masks over the arguments. In order: those that the op writes, those whose values select its lowering,
  // its weights, and those that its lowerings do not look at.
  uint64_t written, structural, weights, unread;
  bool has_lowerings;
  Queues queues;
  // A mask of the arguments that make the op draw random numbers unless they are zero.
  uint64_t dropout;
  Decomposition decomposition;
  // Whether autocast reaches the ops that the op's kernel calls, and may turn a result into float32.
  bool widens_under_autocast;
  // The op's lowerings, keyed by the structure of the arguments. Needs the Lock.
  mutable KeyMap<std::shared_ptr<const Decision>> decisions = {};
  // The same op's rule under another policy, or from an earlier generation.
  const Rule* next = nullptr;
};

} // namespace eagerlayout
