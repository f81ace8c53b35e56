// The kernel cache: from a loop nest's key to a compiled kernel.
#pragma once

#include "base/policy.h"
#include "device/kernel.h"

namespace eagerlayout {

struct KernelSlot {
  std::vector<int64_t> key;
  c10::Device device;
  // Null while compiling, and for good if that failed.
  std::atomic<const Kernel*> kernel = nullptr;
  std::atomic<bool> settled = false;
};

// A new plan is queued for compilation. Needs the Lock.
std::shared_ptr<KernelSlot> find_kernel_slot(IntArrayRef key, c10::Device device, const Policy& policy);

// The plan's kernel, ready to launch, or null if ATen must stand in. Needs the Lock.
const Kernel* kernel_of(const std::shared_ptr<KernelSlot>& slot, const Policy& policy);

// For the compiling thread, without the GIL: waits a while for plans to be queued.
void wait_for_queued_slots(std::chrono::milliseconds timeout);
std::vector<std::shared_ptr<KernelSlot>> take_queued_slots();

} // namespace eagerlayout
