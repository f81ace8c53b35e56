// Runs many launches of one kernel as a single launch of its multi-tensor form, which reads their arguments
// from a table on the device. eagerlayout/codegen/triton/multi_tensor.py generates that form and documents
// the table. Needs the Lock and a QueueScope.
#pragma once

#include "device/kernel_cache.h"
#include "ir/kernel_arguments.h"

namespace eagerlayout {

struct Launch {
  Launch(std::shared_ptr<KernelSlot> slot, Extents extents, int64_t bytes)
      : slot(std::move(slot)), extents(extents), bytes(bytes) {}

  std::shared_ptr<KernelSlot> slot;
  Extents extents;
  // What it stores, for reports.
  int64_t bytes;
  KernelArguments arguments;
  // Tells which launches were made, should a later one throw.
  bool is_made = false;
};

// Makes the launches in any order, and with as few kernels as have compiled. Each one's own kernel must be
// ready, all must be on one device, and none may use what another writes.
void launch_together(std::span<Launch> launches, const Policy& policy);

} // namespace eagerlayout
