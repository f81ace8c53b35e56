// Pending writes: in-place ops on plain tensors that have been recorded but not run. An optimizer's step is a
// chain of them, which one kernel can then do in a single pass. Until a write is performed, the tensor's
// value is the write's node, and the storage's readers go on reading the old memory. eval/writes.h performs
// them. Needs the Lock.
//
// Invariant: between calls into the runtime, a storage with a pending write is armed, and its only tensor has
// a read hook. So whoever reads or writes it, on any thread, performs the write first.
#pragma once

#include "base/policy.h"
#include "device/read_hook.h"
#include "ir/operand.h"

namespace eagerlayout {

struct PendingWrite {
  // Null once the write has been performed. No lazy storage holds it.
  Use value;
  Operand destination;
  // Null if the tensor cannot have one. The write must then be performed before its op returns.
  c10::intrusive_ptr<ReadHook> hook;
  const Policy* policy;
  // As ValueHolder::owner.
  const void* owner;
};

struct PendingWrites {
  bool any() const {
    return perform.load(std::memory_order_relaxed) != nullptr;
  }
  // Whether a library call on the device should come after them, as it did in the program.
  bool are_urgent_on(c10::Device device) const {
    return device.is_cuda() ? are_urgent_on_gpu : are_urgent_on_cpu;
  }

  // Oldest first, with at most one for each storage.
  std::vector<PendingWrite> all;
  // Performs them all. Null while there are none, which may be tested without the Lock.
  std::atomic<void (*)()> perform = nullptr;
  bool are_being_performed = false;
  // Whether any lacks a hook.
  bool are_due = false;
  // Whether any, on the CPU and on a GPU, has more than one element. Others, such as the counters of batch
  // norms, wait for as long as they can, and so share a launch.
  std::atomic<bool> are_urgent_on_cpu = false, are_urgent_on_gpu = false;
};
inline PendingWrites& pending_writes = immortal<PendingWrites>();

// Performs the pending writes, if there are any. Takes the Lock.
inline void perform_pending_writes() {
  if (void (*const perform)() = pending_writes.perform) {
    perform();
  }
}

// The storage's pending write, if it is to exactly the tensor's elements and this thread may build on it.
PendingWrite* pending_write_to(const BorrowedStorage& borrowed, const at::Tensor& tensor);

// Ends the storage's pending write, and leaves its memory as it is.
void end_write(BorrowedStorage& borrowed);

// Drops the writes that have been performed.
void forget_finished_writes();

} // namespace eagerlayout
