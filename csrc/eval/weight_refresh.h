// Keeps cached weights current on a GPU, where checking their sources for changes would need a
// synchronisation. The write barrier is not enough: it misses writes by native code, and fires before a write
// that another stream may finish much later. So each forward pass recomputes its cached weights, in stream
// order and in a few launches.
//
// A forward pass is a stretch of one thread's work in which each layer's input descends from an earlier
// layer's output, no weight is used twice, and the program neither synchronises nor leaves a block. The first
// weight of a pass remembers which others followed it, and the next pass computes them all together. Needs
// the Lock.
#pragma once

#include "eval/multi_tensor.h"

namespace eagerlayout {

// An expression that reads only weights, and a buffer with its value as of some forward pass.
class RefreshedWeight {
 public:
  RefreshedWeight(Node& value, IntArrayRef strides);

  // The current value, for a layer whose input descends from `pass`. If that pass has ended, begins a new one
  // and assigns it to `pass`.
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
  // Empty unless one kernel with one output does all the work.
  std::optional<Launch> launch_;
  // The buffers that `launch_` reads, and their storages.
  c10::SmallVector<std::pair<const Node*, c10::weak_intrusive_ptr<c10::StorageImpl>>, 4> operands_;
  Pass computed_in_ = 0, used_in_ = 0;
  // How many more times the weight was computed ahead than it was used, lately.
  int surplus_ = 0;
  // How many more uses compute the weight on demand, after `surplus_` grew too large.
  int refusals_left_ = 0;
  // Null unless a pass has begun with this weight.
  std::shared_ptr<Followers> followers_;
};

// Makes the next layer on this thread begin a pass. Needs no Lock.
void end_forward_pass();

} // namespace eagerlayout
