#include "device/read_hook.h"

#include "device/queue.h"
#include "device/streams.h"

namespace eagerlayout {

bool HookedImpl::has_storage() const {
  wait_for_plain_writes(device_default());
  return TensorImpl::has_storage();
}

const c10::Storage& HookedImpl::storage() const {
  wait_for_plain_writes(device_default());
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::BackendMeta> ReadHookMeta::clone(const c10::intrusive_ptr<c10::BackendMeta>&) const {
  wait_for_plain_writes(device);
  return {};
}

bool hook_reads(const at::Tensor& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const c10::BackendMeta* meta = impl->get_backend_meta();
  const bool is_torchs = typeid(*impl) == typeid(c10::TensorImpl);
  if (!(is_torchs || dynamic_cast<HookedImpl*>(impl)) || (meta && !dynamic_cast<const ReadHookMeta*>(meta))) {
    return false;
  }
  if (!meta) {
    impl->set_backend_meta(c10::make_intrusive<ReadHookMeta>(tensor.device()));
  }
  if (is_torchs) {
    // Python and autograd know the tensor by its address, so its type changes in place. In the Itanium C++
    // ABI, the two types differ only in their first word, the pointer to the virtual table.
    static_assert(sizeof(HookedImpl) == sizeof(c10::TensorImpl));
    static const auto* const model = new HookedImpl(
        c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta(), c10::Device(c10::kCPU));
    std::memcpy(static_cast<void*>(impl), static_cast<const void*>(model), sizeof(void*));
  }
  return true;
}

void wait_for_plain_writes(c10::Device device) {
  // Assigning to `.data` can move a hooked tensor to any kind of device.
  if (!device.is_cuda() && !device.is_cpu()) {
    return;
  }
  Queue& queue = Queue::of(device);
  if (const Ticket ticket = queue.last_plain_write; !queue.has_issued(ticket)) {
    queue.wait_for(ticket, "a tensor was read after a write in place");
    const Lock lock;
    order_after_deferred_work(device);
  }
}

} // namespace eagerlayout
