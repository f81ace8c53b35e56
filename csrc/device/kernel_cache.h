// The kernel cache: from a loop nest's key to a compiled kernel.
#pragma once

#include "base/policy.h"
#include "device/kernel.h"

namespace eagerlayout {

// An entry of the cache, which exists before its kernel does.
struct KernelSlot {
  std::vector<int64_t> key;
  c10::Device device;
  Backend backend;
  // Null while compiling, and for good if that failed.
  std::atomic<const Kernel*> kernel = nullptr;
  // Whether `kernel` has its final value.
  std::atomic<bool> is_final = false;
};

// Finds or creates the slot for `key`. A new slot is queued for background compilation, unless kernel_of()
// will compile it synchronously or it needs no kernel. Needs the Lock.
std::shared_ptr<KernelSlot> find_kernel_slot(IntArrayRef key, c10::Device device, const Policy& policy);

// The slot's kernel, ready to launch, or null if the caller must use the ATen fallback. Needs the Lock.
const Kernel* kernel_of(const std::shared_ptr<KernelSlot>& slot, const Policy& policy);

// Waits until a slot is queued or the timeout ends. The compiling thread calls it, without the GIL.
void wait_for_queued_slots(std::chrono::milliseconds timeout);
std::vector<std::shared_ptr<KernelSlot>> take_queued_slots();

} // namespace eagerlayout
