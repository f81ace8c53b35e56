#include "device/read_hook.h"

#include "device/queue.h"
#include "device/streams.h"

namespace eagerlayout {

void ReadHook::wait() const {
  if (thread_state.only_notes_address) {
    return;
  }
  void (*const perform)() = perform_write;
  if (perform) {
    perform();
  }
  if (const Ticket ticket = last_write; perform || (ticket != 0 && !Queue::of(device).has_issued(ticket))) {
    Queue::of(device).wait_for(ticket, "a tensor was read after a write in place");
    const Lock lock;
    follow(written);
  }
}

c10::intrusive_ptr<c10::BackendMeta> ReadHook::clone(const c10::intrusive_ptr<c10::BackendMeta>&) const {
  wait();
  return {};
}

void HookedImpl::wait_for_write() const {
  if (const auto* hook = dynamic_cast<const ReadHook*>(const_cast<HookedImpl*>(this)->get_backend_meta())) {
    hook->wait();
  }
}

bool HookedImpl::has_storage() const {
  wait_for_write();
  return TensorImpl::has_storage();
}

const c10::Storage& HookedImpl::storage() const {
  wait_for_write();
  return TensorImpl::storage();
}

ReadHook* hook_reads(const at::Tensor& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const bool is_torchs = typeid(*impl) == typeid(c10::TensorImpl);
  if (!is_torchs && !dynamic_cast<HookedImpl*>(impl)) {
    return nullptr;
  }
  if (!impl->get_backend_meta()) {
    impl->set_backend_meta(c10::make_intrusive<ReadHook>(tensor.device()));
  }
  auto* hook = dynamic_cast<ReadHook*>(impl->get_backend_meta());
  if (!hook || hook->device != tensor.device()) {
    return nullptr;
  }
  if (is_torchs) {
    // Python and autograd know the tensor by its address, so its type changes in place.
    static const auto* const model = new HookedImpl(
        c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta(), c10::Device(c10::kCPU));
    change_type(*impl, *model);
  }
  return hook;
}

} // namespace eagerlayout
