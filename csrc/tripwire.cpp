#include "torch_headers.h"

#include "tripwire.h"

namespace eagerlayout {

#if EAGERLAYOUT_HAS_MATERIALIZER

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.has_materializer();
}

void arm(c10::StorageImpl& storage) {
  storage.set_materializer([](c10::StorageImpl* tripped) {
    Lock lock;
    on_tripped(*tripped);
  });
}

void disarm(c10::StorageImpl& storage) {
  if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) {
    storage.clear_materializer();
  }
}

#else

// Before torch 2.13 the only hook on a write is copy-on-write. An armed storage shares its memory with a
// second, pretended owner, so that a write asks the storage's allocator for a copy. That allocator is a
// Tripwire, which runs the callback and hands back the very same memory.
namespace {

using c10::impl::cow::COWDeleterContext;
using Memory = std::unique_ptr<void, c10::DeleterFnPtr>;

// The context's fields are private, but an explicit instantiation may name them.
int64_t owners_of(COWDeleterContext& context);
Memory& memory_of(COWDeleterContext& context);
template <auto Owners, auto Data>
struct Fields {
  friend int64_t owners_of(COWDeleterContext& context) {
    return (context.*Owners).load();
  }
  friend Memory& memory_of(COWDeleterContext& context) {
    return context.*Data;
  }
};
template struct Fields<&COWDeleterContext::refcount_, &COWDeleterContext::data_>;

// Torch copies a storage's allocator pointer into other storages, so a Tripwire is never destroyed, always
// forwards to the same real allocator, and takes a call from a stranger as a harmless false alarm.
struct Tripwire final : c10::Allocator {
  explicit Tripwire(c10::Allocator* real) : real(real) {}

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    if (destination != source) {
      real->copy_data(destination, source, bytes);
    }
  }
  COWDeleterContext& context() const {
    return *static_cast<COWDeleterContext*>(second_owner.get_context());
  }
  bool still_shares() const {
    return storage->data_ptr().get_context() == second_owner.get_context();
  }
  c10::DataPtr take_memory() {
    Memory memory = std::move(memory_of(context()));
    void* address = memory.release();
    return {address, address, memory.get_deleter(), second_owner.device()};
  }
  void retire();

  c10::Allocator* const real;
  // Null while idle. The write barrier keeps an armed storage alive.
  c10::StorageImpl* storage = nullptr;
  c10::DataPtr second_owner;
};

struct Tripwires {
  ska::flat_hash_map<c10::StorageImpl*, Tripwire*> armed;
  // First in, first out: a Tripwire that has just tripped is reused last, when torch is done with it.
  ska::flat_hash_map<c10::Allocator*, std::deque<Tripwire*>> idle;
};
constexpr size_t kRestingTripwires = 64;

void Tripwire::retire() {
  if (storage->allocator() == this) {
    storage->set_allocator(real);
  }
  immortal<Tripwires>().armed.erase(std::exchange(storage, nullptr));
  immortal<Tripwires>().idle[real].push_back(this);
}

c10::DataPtr Tripwire::allocate(size_t bytes) {
  Lock lock;
  if (!storage) {
    return real->allocate(bytes);
  }
  const c10::Storage alive(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  // Torch gives up the storage's share before it asks for the copy, and nobody else does that.
  const bool copying = still_shares() && owners_of(context()) == 1;
  try {
    on_tripped(*storage);
  } catch (...) {
    if (copying) {
      context().increment_refcount();
    }
    throw;
  }
  if (copying) {
    // Torch holds the context's mutex, so the emptied context must stay until this Tripwire is reused.
    retire();
    return take_memory();
  }
  retire();
  second_owner.clear();
  return real->allocate(bytes);
}

} // namespace

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.data_ptr().get_deleter() == &c10::impl::cow::cow_deleter;
}

void arm(c10::StorageImpl& storage) {
  auto& idle = immortal<Tripwires>().idle[storage.allocator()];
  Tripwire* wire = nullptr;
  if (idle.size() > kRestingTripwires) {
    wire = idle.front();
    idle.pop_front();
  } else {
    wire = new Tripwire(storage.allocator());
  }
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  void* address = pointer.get();
  auto* context = new COWDeleterContext(pointer.move_context());
  context->increment_refcount();
  wire->storage = &storage;
  wire->second_owner = {address, context, &c10::impl::cow::cow_deleter, storage.device()};
  storage.set_allocator(wire);
  storage.set_data_ptr_noswap({address, context, &c10::impl::cow::cow_deleter, storage.device()});
  immortal<Tripwires>().armed[&storage] = wire;
}

void disarm(c10::StorageImpl& storage) {
  auto& armed = immortal<Tripwires>().armed;
  const auto found = armed.find(&storage);
  if (found == armed.end()) {
    return;
  }
  Tripwire& wire = *found->second;
  if (wire.still_shares()) {
    const int64_t owners = owners_of(wire.context());
    if (owners == 1) {
      return; // A writer is on its way into allocate(), which finishes the job.
    }
    if (owners == 2) {
      storage.set_data_ptr_noswap(wire.take_memory());
    }
  }
  wire.retire();
  wire.second_owner.clear();
}

#endif

} // namespace eagerlayout
