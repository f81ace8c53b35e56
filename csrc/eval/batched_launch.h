// Many launches of one kernel as a single launch, which reads their arguments from a table on the device.
// eagerlayout/kernels/batch.py writes that kernel and documents the table. Needs the Lock.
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

// The one launch that would write a pending value into `destination`. None if it takes more.
std::optional<Launch> plan_launch(const NodePtr& value, const at::Tensor& destination, const Policy& policy);

class BatchedLaunch {
 public:
  // The launches have one plan, and none reads what another writes.
  BatchedLaunch(std::vector<Launch> launches, const Policy& policy);

  // False, with nothing done, while its kernel is compiling. Needs QueueScope.
  bool run(const Policy& policy);

 private:
  void upload_table(const Kernel& kernel);

  std::vector<Launch> launches_;
  std::shared_ptr<KernelSlot> slot_;
  at::Tensor table_;
  int64_t programs_ = 0;
  // Where in the table each program's row is named.
  int64_t owners_offset_ = 0;
};

} // namespace eagerlayout
