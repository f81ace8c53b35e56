// Turns fusion plans into launches. A batch holds them back until finish(), so that those of one kernel can
// become one multi-tensor launch. Needs the Lock.
//
// Invariant: the nodes that a held launch stores stay pending, and so keep its inputs alive and unchanged. No
// other device work runs while a batch holds a launch.
#pragma once

#include "eval/multi_tensor.h"
#include "fusion/plan.h"

namespace eagerlayout {

class Batch {
 public:
  Batch() = default;
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  // Drops the launches that it still holds.
  ~Batch();

  // Whether the graph's launch must wait for those that are held, or they retain enough memory already.
  bool must_finish_before(const GraphKey& graph, const Policy& policy) const;
  // Whether the plan's launch could overwrite what a held launch reads.
  bool must_finish_before(const FusionPlan& plan, const GraphKey& graph, const Demand& demand);
  // The plan's kernels must be ready. Needs a QueueScope.
  void add(const FusionPlan& plan, const GraphKey& graph, const Demand& demand, const Policy& policy);
  // Makes the launches, and turns their outputs into buffers. Returns whether there were any.
  bool finish();

 private:
  struct Output {
    NodePtr node;
    // The node's new buffer, if it gets one.
    c10::Storage storage;
    Dims strides;
    // Set if the node is this storage's pending write.
    BorrowedStorage* written;
    // The range of the launches that store it.
    size_t first_launch, launches;
  };

  void clear();

  c10::SmallVector<Launch, 1> launches_;
  c10::SmallVector<Output, 4> outputs_;
  // The storages that the first `indexed_` launches use.
  std::optional<ska::flat_hash_set<const c10::StorageImpl*>> used_;
  size_t indexed_ = 0;
  const Policy* policy_ = nullptr;
  int64_t new_bytes_ = 0;
};

} // namespace eagerlayout
