#include "device/write_hook.h"

#include "base/lock.h"
#include "base/torch_versions.h"

namespace eagerlayout {
namespace {

// Torch's hook takes a plain function, with no room for a context.
WriteCallback on_write = nullptr;

} // namespace

#if EAGERLAYOUT_HAS_MATERIALIZER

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

#else

// Before torch 2.13, the only hook on a write is copy-on-write (COW). Arming makes the storage COW and
// inflates the reference count of its COW context with pretended owners, so that a write asks the storage's
// allocator for a copy. That allocator is a WriteHook, which runs the callback and returns the same memory. A
// "share" below is one count of that reference count.
namespace {

using c10::impl::cow::COWDeleterContext;
using Memory = std::unique_ptr<void, c10::DeleterFnPtr>;

// Each writer gives up one share before it calls the allocator, so the shares must outnumber the threads.
constexpr int64_t kPretendedOwners = 1 << 20;
// How many hooks arm() examines to find one whose storage has died. More than one, so that dead hooks are
// reused before the pool grows further.
constexpr int kHooksExamined = 4;

// The context's fields are private, but an explicit instantiation may name them.
std::atomic<int64_t>& shares_of(COWDeleterContext& context);
Memory& memory_of(COWDeleterContext& context);
template <auto Shares, auto Data>
struct Fields {
  friend std::atomic<int64_t>& shares_of(COWDeleterContext& context) {
    return context.*Shares;
  }
  friend Memory& memory_of(COWDeleterContext& context) {
    return context.*Data;
  }
};
template struct Fields<&COWDeleterContext::refcount_, &COWDeleterContext::data_>;

// Torch copies allocator pointers between storages, so a WriteHook is never freed, never changes its real
// allocator, and may be called for another storage. Such a call causes a needless snapshot at worst, and then
// forwards to the real allocator.
//
// A writer on another thread may be anywhere in torch's COW code, holding the context's lock and waiting for
// the Lock. So a hook keeps its storage and its context for as long as that storage lives.
struct WriteHook final : c10::Allocator {
  explicit WriteHook(c10::Allocator* real) : real(real) {}

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    if (destination != source) {
      real->copy_data(destination, source, bytes);
    }
  }
  // How many writers have given up their share and have yet to call allocate(), which gives it back. Each
  // `torch._lazy_clone` of the storage adds a share, and so makes this negative.
  int64_t writers_waiting() const {
    return kPretendedOwners + 1 - shares_of(*context);
  }
  // Returns an owning pointer to the armed memory. Torch releases the pointer that it replaces without
  // freeing it, so it is safe to give one to every writer.
  c10::DataPtr hand_over() {
    static_cast<void>(memory_of(*context).release());
    return {address, address, real->raw_deleter(), device};
  }
  // Removes the pretended owners and leaves the context, which still owns the memory, to torch. Used when a
  // lazy clone shares the memory, or the storage gets new memory.
  void abandon_context();

  c10::Allocator* const real;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  COWDeleterContext* context = nullptr;
  void* address = nullptr;
  c10::Device device = c10::kCPU;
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

void WriteHook::abandon_context() {
  shares_of(*context) -= kPretendedOwners - 1;
  c10::impl::cow::cow_deleter(std::exchange(context, nullptr));
}

c10::DataPtr WriteHook::allocate(size_t bytes) {
  const Lock lock;
  lock.make_exclusive();
  const auto alive = context ? storage->lock() : nullptr;
  // A resize needs new memory. It calls allocate() before it gives up its share, and so is not taken for a
  // writer.
  const bool copying = alive && writers_waiting() > 0 && alive->data() == address && alive->nbytes() == bytes;
  if (copying) {
    ++shares_of(*context);
  }
  if (armed && alive) {
    on_write(*alive);
    armed = false;
    if (!copying) {
      abandon_context();
    }
  }
  return copying ? hand_over() : real->allocate(bytes);
}

} // namespace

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
  hook->address = pointer.get();
  hook->device = storage.device();
  if (hook->context) {
    memory_of(*hook->context) = pointer.move_context();
  } else {
    hook->context = new COWDeleterContext(pointer.move_context());
    shares_of(*hook->context) += kPretendedOwners;
  }
  hook->armed = true;
  storage.set_data_ptr_noswap({hook->address, hook->context, &c10::impl::cow::cow_deleter, hook->device});
}

void disarm(c10::StorageImpl& storage) {
  WriteHook* hook = own_hook_of(storage);
  if (!hook || !std::exchange(hook->armed, false)) {
    return;
  }
  const c10::DataPtr& pointer = storage.data_ptr();
  if (pointer.get_context() == hook->address) {
    // A writer that passed allocate() before this arming has since given the storage its memory back.
    static_cast<void>(memory_of(*hook->context).release());
  } else if (pointer.get_context() != hook->context || hook->writers_waiting() < 0) {
    hook->abandon_context();
  } else if (hook->writers_waiting() == 0) {
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap(hook->hand_over());
  }
}

#endif

} // namespace eagerlayout
