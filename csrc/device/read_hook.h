// The read hook: makes anyone who reads one of the program's tensors wait for the queued commands that write
// to such tensors. A storage has no hook on reads, but a tensor's `storage()` and `has_storage()` are
// virtual, and every data pointer and every view is had through them. So the hook can protect a storage only
// while a single tensor has it.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Has no fields, so that an existing TensorImpl can become one.
class HookedImpl : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;

  bool has_storage() const override;
  const c10::Storage& storage() const override;
};

// Installs the hook, for good. Returns false for a tensor that cannot have one. Needs the Lock.
bool hook_reads(const at::Tensor& tensor);

// What the hook does.
void wait_for_plain_writes(c10::Device device);

// The hook for `p.data = t` and `t.detach()`, which copy t's fields without a virtual call on t, but do call
// clone() on its BackendMeta.
struct ReadHookMeta : c10::BackendMeta {
  explicit ReadHookMeta(c10::Device device) : device(device) {}
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>& self) const override;

  const c10::Device device;
};

} // namespace eagerlayout
