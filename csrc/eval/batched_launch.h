// Runs many launches of one kernel as a single launch, which reads their arguments from a table on the
// device. eagerlayout/codegen/triton/weight_refresh.py generates the batched kernel and documents the table.
// Needs the Lock.
#pragma once

#include "device/kernel_cache.h"
#include "ir/node.h"

namespace eagerlayout {

// A launch that can be repeated for as long as its operands stay at their addresses.
struct Launch {
  std::shared_ptr<KernelSlot> slot;
  Extents extents;
  std::vector<int64_t> arguments;
};

// The launch that would write a pending value into `destination`. Empty unless one pointwise kernel with one
// output does all the work.
std::optional<Launch> plan_launch(const NodePtr& value, const at::Tensor& destination, const Policy& policy);

class BatchedLaunch {
 public:
  // The launches must share one kernel slot, and none may read what another writes.
  BatchedLaunch(std::vector<Launch> launches, const Policy& policy);

  // Returns false, with nothing done, while the batched kernel is compiling. Needs a QueueScope.
  bool run(const Policy& policy);

 private:
  void upload_table(const Kernel& kernel);

  std::vector<Launch> launches_;
  std::shared_ptr<KernelSlot> slot_;
  at::Tensor table_;
  int64_t thread_blocks_ = 0;
  // The byte offset in `table_` of the array that gives each thread block's row.
  int64_t owners_offset_ = 0;
};

} // namespace eagerlayout
