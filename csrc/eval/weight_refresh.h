// Keeps cached weights current on a GPU, where their sources cannot be compared without a wait. The write
// barrier will not do: it misses native code, and fires before a write that another stream may finish much
// later. So each forward pass computes its cached weights again, in stream order and in a few launches.
//
// A forward pass is a stretch of one thread's work in which each layer's input descends from an earlier
// layer's output, no weight is used twice, and the program neither synchronises nor leaves a block. Its first
// weight remembers which others followed, and they are computed along with it. Needs the Lock.
#pragma once

#include "eval/batched_launch.h"

namespace eagerlayout {

// A pending value, which reads only weights, and memory that holds it as of some pass.
class RefreshedWeight {
 public:
  RefreshedWeight(Node& value, IntArrayRef strides);

  // The value for a layer whose input descends from `pass`. If that one is over, `pass` becomes a new one.
  static const at::Tensor&
  use(const std::shared_ptr<RefreshedWeight>& self, Pass& pass, const Policy& policy);

 private:
  class Followers;

  bool make_result_private();
  void plan(const Policy& policy);
  void compute(const Policy& policy);
  bool has_moved() const;

  const NodePtr expression_;
  const Dims strides_;
  at::Tensor result_;
  std::optional<Launch> launch_;
  // The buffers that `launch_` reads, and their addresses.
  c10::SmallVector<std::pair<const Node*, const void*>, 4> operands_;
  // Changes whenever `launch_` does.
  int64_t version_ = 0;
  Pass computed_in_ = 0, used_in_ = 0;
  // How many more times it was computed ahead than it was used, lately.
  int surplus_ = 0;
  // How many more uses compute it on demand, after its surplus grew too large.
  int refusals_left_ = 0;
  // Null unless a pass has begun with it.
  std::shared_ptr<Followers> followers_;
};

// Makes the next layer on this thread begin a pass. Needs no Lock.
void end_forward_pass();

} // namespace eagerlayout
