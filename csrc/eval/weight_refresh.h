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

// An expression that reads only weights, and buffers with its value as of some forward pass: one for each
// thread that runs the model on a stream of its own. What the passes have shown serves every lane, and so a
// capture too.
class RefreshedWeight {
 public:
  RefreshedWeight(Node& value, IntArrayRef strides);

  // The current value on the current lane, for a layer whose input descends from `pass`. If that pass has
  // ended, begins a new one and assigns it to `pass`.
  static c10::Storage use(const std::shared_ptr<RefreshedWeight>& self, Pass& pass, const Policy& policy);

  // Drops the buffers of the lane's capture. Appends to `read_ahead` the storages that the capture read only
  // for weights that it then did not use.
  static void forget_capture(const Lane& lane, std::vector<c10::Storage>& read_ahead);

 private:
  class Replica;
  class Followers;

  // Null if the expression reads another lane's private buffer.
  static std::shared_ptr<Replica> replica_here(const std::shared_ptr<RefreshedWeight>& self);

  const NodePtr expression_;
  const Dims strides_;
  // Oldest first.
  std::vector<std::shared_ptr<Replica>> replicas_;
  // Whether one kernel with one output does all the work.
  bool is_one_launch_ = false;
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
