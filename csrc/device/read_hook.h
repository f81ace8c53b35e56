// The read hook: makes anyone who reads one of the program's tensors wait for the pending write, or the
// queued command, that writes to it. A storage has no hook on reads, but a tensor's `storage()` and
// `has_storage()` are virtual, and every data pointer and every view is had through them. So the hook can
// protect a storage only while a single tensor has it.
#pragma once

#include "device/block.h"
#include "device/lane.h"

namespace eagerlayout {

// The hook's state. It is a BackendMeta because `p.data = t` and `t.detach()` copy t's fields without a
// virtual call on t, but do call clone() on its BackendMeta.
struct ReadHook : c10::BackendMeta {
  explicit ReadHook(c10::Device device) : device(device) {}
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>& self) const override;
  void wait() const;

  const c10::Device device;
  std::atomic<Ticket> last_write = 0;
  // The last write on a GPU. Needs the Lock.
  Mark written;
  // While a write is pending, the function that performs it: see ir/pending_writes.h.
  std::atomic<void (*)()> perform_write = nullptr;
};

// Has no fields, so that an existing TensorImpl can become one.
class HookedImpl : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;

  bool has_storage() const override;
  const c10::Storage& storage() const override;

 protected:
  void wait_for_write() const;
};

// Installs the hook, for good, unless the tensor has it. Null if the tensor cannot have one. Needs the Lock.
ReadHook* hook_reads(const at::Tensor& tensor);

} // namespace eagerlayout
