#include "device/write_hook.h"

#include "base/lock.h"
#include "base/redirect.h"
#include "base/torch_versions.h"
#include "device/queue.h"

namespace eagerlayout {
namespace {

// Torch's hook takes a plain function, with no room for a context.
WriteCallback on_write = nullptr;

} // namespace

#if EAGERLAYOUT_HAS_MATERIALIZER

bool can_arm() {
  return true;
}

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.has_materializer();
}

const c10::Allocator* real_allocator(const c10::StorageImpl& storage) {
  return storage.allocator();
}

void arm(c10::StorageImpl& storage, WriteCallback callback) {
  on_write = callback;
  storage.set_materializer([](c10::StorageImpl* written) {
    const Lock lock;
    lock.make_exclusive();
    on_write(*written);
  });
}

void disarm(c10::StorageImpl& storage) {
  if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) {
    storage.clear_materializer();
  }
}

namespace {

// Growing a storage replaces its memory without asking for a writable pointer, but does ask its allocator.
// Torch copies allocator pointers between storages, so this is never freed.
struct ResizeHook final : c10::Allocator {
  explicit ResizeHook(c10::Allocator* real) : real(real) {}

  c10::DataPtr allocate(size_t bytes) override {
    Queue::wait_for_all_queues("a queued command's input is about to move");
    return real->allocate(bytes);
  }
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    real->copy_data(destination, source, bytes);
  }

  c10::Allocator* const real;
};

} // namespace

void hook_resizes(c10::StorageImpl& storage) {
  auto& hooks = immortal<std::unordered_map<c10::Allocator*, ResizeHook>>();
  storage.set_allocator(&hooks.try_emplace(storage.allocator(), storage.allocator()).first->second);
}

void unhook_resizes(c10::StorageImpl& storage) {
  if (const auto* hook = dynamic_cast<ResizeHook*>(storage.allocator())) {
    storage.set_allocator(hook->real);
  }
}

#else

// Before torch 2.13, the only hook on a write is copy-on-write (COW), so arming makes the storage COW.
// Torch's own COW code cannot serve threads that share a storage. A writer tests for COW and then calls
// materialize_cow_storage(), which fails if the storage has stopped being COW in between, whether by disarm()
// or by a second writer. It also fails inside at::parallel_for, where a kernel meets a storage that another
// thread has armed since the kernel began.
//
// So the two functions that start and end COW are redirected to ones that take the Lock, and fire the hook if
// the storage is armed by then. Torch's never see an armed storage. Without the Lock, a thread reads only the
// address and device, which never change, and the deleter, which it tests again under the Lock.
namespace {

using c10::impl::cow::COWDeleterContext;
using Memory = std::unique_ptr<void, c10::DeleterFnPtr>;

// How many hooks arm() examines to find one whose storage has died. More than one, so that dead hooks are
// reused before the pool grows further.
constexpr int kHooksExamined = 4;

// The context's memory is private, but an explicit instantiation may name it.
Memory& memory_of(COWDeleterContext& context);
template <auto Data>
struct Fields {
  friend Memory& memory_of(COWDeleterContext& context) {
    return context.*Data;
  }
};
template struct Fields<&COWDeleterContext::data_>;

// The allocator of a storage that has been armed. It holds the hook's state, and fires the hook on a resize,
// which may replace the memory without asking for a writable pointer.
//
// Torch copies allocator pointers between storages, so a WriteHook is never freed, never changes its real
// allocator, and may be called for another storage. Such a call causes a needless snapshot at worst, and then
// forwards to the real allocator.
struct WriteHook final : c10::Allocator {
  explicit WriteHook(c10::Allocator* real) : real(real) {}

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    real->copy_data(destination, source, bytes);
  }

  c10::Allocator* const real;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  // Owns the memory while the storage is armed, and is kept for the next arming. It counts two references
  // throughout: the hook's and the armed storage's.
  COWDeleterContext* context = nullptr;
  bool armed = false;
};

struct WriteHooks {
  // Every hook, by its real allocator. The least recently examined comes first.
  ska::flat_hash_map<c10::Allocator*, std::deque<WriteHook*>> all;
};

WriteHook* hook_of(const c10::StorageImpl& storage) {
  const c10::Allocator* allocator = storage.allocator();
  return allocator && &typeid(*allocator) == &typeid(WriteHook)
      ? const_cast<WriteHook*>(static_cast<const WriteHook*>(allocator))
      : nullptr;
}

// The storage's hook, unless torch only copied the allocator pointer from another storage.
WriteHook* own_hook_of(const c10::StorageImpl& storage) {
  WriteHook* hook = hook_of(storage);
  return hook && hook->storage->_unsafe_get_target() == &storage ? hook : nullptr;
}

WriteHook* unused_hook(c10::Allocator* real) {
  std::deque<WriteHook*>& hooks = immortal<WriteHooks>().all[real];
  for (int examined = 0; examined < kHooksExamined && !hooks.empty(); ++examined) {
    hooks.push_back(hooks.front());
    hooks.pop_front();
    if (hooks.back()->storage->expired()) {
      return hooks.back();
    }
  }
  return hooks.emplace_back(new WriteHook(real));
}

void fire_if_armed(c10::StorageImpl& storage, const Lock& lock) {
  const auto is_armed = [&] {
    const WriteHook* hook = own_hook_of(storage);
    return hook && hook->armed;
  };
  if (is_armed()) {
    lock.make_exclusive();
  }
  // Another writer may have fired the hook during that wait.
  if (is_armed()) {
    on_write(storage);
    disarm(storage);
  }
}

c10::DataPtr WriteHook::allocate(size_t bytes) {
  const Lock lock;
  if (const auto alive = armed ? storage->lock() : nullptr) {
    fire_if_armed(*alive, lock);
  }
  return real->allocate(bytes);
}

void* torchs_materialize = nullptr;
void* torchs_lazy_clone = nullptr;

void materialize_under_lock(c10::StorageImpl& storage) {
  const Lock lock;
  fire_if_armed(storage, lock);
  // Only a lazy clone, or its source, is still COW.
  if (may_be_armed(storage)) {
    reinterpret_cast<decltype(&materialize_under_lock)>(torchs_materialize)(storage);
  }
}

c10::intrusive_ptr<c10::StorageImpl> lazy_clone_under_lock(c10::StorageImpl& storage) {
  const Lock lock;
  fire_if_armed(storage, lock);
  return reinterpret_cast<decltype(&lazy_clone_under_lock)>(torchs_lazy_clone)(storage);
}

template <class Function>
bool redirect_cow(Function* function, Function* replacement, void*& original) {
  return redirect_calls(reinterpret_cast<void*>(function), reinterpret_cast<void*>(replacement), original);
}

const bool cow_is_redirected =
    redirect_cow(&c10::impl::cow::materialize_cow_storage, &materialize_under_lock, torchs_materialize) &&
    redirect_cow(&c10::impl::cow::lazy_clone_storage, &lazy_clone_under_lock, torchs_lazy_clone);

} // namespace

bool can_arm() {
  return cow_is_redirected;
}

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.data_ptr().get_deleter() == &c10::impl::cow::cow_deleter;
}

const c10::Allocator* real_allocator(const c10::StorageImpl& storage) {
  const WriteHook* hook = hook_of(storage);
  return hook ? hook->real : storage.allocator();
}

void arm(c10::StorageImpl& storage, WriteCallback callback) {
  on_write = callback;
  WriteHook* hook = own_hook_of(storage);
  if (!hook) {
    hook = unused_hook(allocator_of(storage.device_type()));
    hook->storage.emplace(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
    storage.set_allocator(hook);
  }
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (hook->context) {
    memory_of(*hook->context) = pointer.move_context();
  } else {
    hook->context = new COWDeleterContext(pointer.move_context());
    hook->context->increment_refcount();
  }
  hook->armed = true;
  storage.set_data_ptr_noswap({pointer.get(), hook->context, &c10::impl::cow::cow_deleter, pointer.device()});
}

void disarm(c10::StorageImpl& storage) {
  WriteHook* hook = own_hook_of(storage);
  if (!hook || !std::exchange(hook->armed, false)) {
    return;
  }
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.get_context() != hook->context) {
    // The storage was given other memory unseen. Dropping the hook's reference frees the old memory.
    c10::impl::cow::cow_deleter(std::exchange(hook->context, nullptr));
    return;
  }
  Memory& memory = memory_of(*hook->context);
  pointer.release_context();
  storage.set_data_ptr_noswap({pointer.get(), memory.release(), memory.get_deleter(), pointer.device()});
}

void hook_resizes(c10::StorageImpl&) {}
void unhook_resizes(c10::StorageImpl&) {}

#endif

} // namespace eagerlayout
