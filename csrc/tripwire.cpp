#include "torch_headers.h"

#include "tripwire.h"

namespace eagerlayout {

#if EAGERLAYOUT_HAS_MATERIALIZER

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.has_materializer();
}

const c10::Allocator* real_allocator(const c10::StorageImpl& storage) {
  return storage.allocator();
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
// crowd of pretended owners, so that a write asks the storage's allocator for a copy. That allocator is a
// Tripwire, which runs the callback and hands back the very same memory.
namespace {

using c10::impl::cow::COWDeleterContext;
using Memory = std::unique_ptr<void, c10::DeleterFnPtr>;

// Each writer gives up one share before it asks, so there must be more than there can be threads.
constexpr int64_t kPretendedOwners = 1 << 20;
constexpr size_t kRestingTripwires = 64;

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
  // Writers that have given up a share and not been answered. Lazy clones make it negative.
  int64_t writers_waiting() const {
    return kPretendedOwners + 1 - shares_of(*context) - writers_served;
  }
  // Torch lets go of the pointer that it replaces without freeing it, so every writer may get an owning one.
  c10::DataPtr hand_over() {
    static_cast<void>(memory_of(*context).release());
    return {address, address, real->raw_deleter(), device};
  }
  void rest();
  void detach();

  c10::Allocator* const real;
  // A Tripwire that has tripped stays attached until it is reused, for writers that are still on their way.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  COWDeleterContext* context = nullptr;
  void* address = nullptr;
  c10::Device device = c10::kCPU;
  bool armed = false;
  int64_t writers_served = 0;
};

struct Tripwires {
  // First in, first out.
  ska::flat_hash_map<c10::Allocator*, std::deque<Tripwire*>> resting;
};

Tripwire* tripwire_of(const c10::StorageImpl& storage) {
  const c10::Allocator* allocator = storage.allocator();
  return allocator && &typeid(*allocator) == &typeid(Tripwire)
      ? const_cast<Tripwire*>(static_cast<const Tripwire*>(allocator))
      : nullptr;
}

void Tripwire::rest() {
  armed = false;
  immortal<Tripwires>().resting[real].push_back(this);
}

void Tripwire::detach() {
  if (!context) {
    return;
  }
  if (const auto alive = storage->lock(); alive && alive->allocator() == this) {
    alive->set_allocator(real);
  }
  storage.reset();
  if (memory_of(*context)) {
    shares_of(*context) -= kPretendedOwners - 1;
  } else {
    shares_of(*context) = 1;
  }
  c10::impl::cow::cow_deleter(std::exchange(context, nullptr));
}

c10::DataPtr Tripwire::allocate(size_t bytes) {
  Lock lock;
  const auto alive = context ? storage->lock() : nullptr;
  // A resize gives up the storage's share too, but only after it has asked for memory.
  const bool copying = alive && writers_waiting() > 0 && alive->data() == address;
  if (armed) {
    try {
      on_tripped(*alive);
    } catch (...) {
      shares_of(*context) += copying;
      throw;
    }
    rest();
    if (!copying) {
      detach();
    }
  }
  writers_served += copying;
  return copying ? hand_over() : real->allocate(bytes);
}

} // namespace

bool may_be_armed(const c10::StorageImpl& storage) {
  return storage.data_ptr().get_deleter() == &c10::impl::cow::cow_deleter;
}

const c10::Allocator* real_allocator(const c10::StorageImpl& storage) {
  const Tripwire* wire = tripwire_of(storage);
  return wire ? wire->real : storage.allocator();
}

void arm(c10::StorageImpl& storage) {
  c10::Allocator* real = c10::GetAllocator(storage.device_type());
  auto& resting = immortal<Tripwires>().resting[real];
  Tripwire* wire = nullptr;
  if (resting.size() > kRestingTripwires) {
    wire = resting.front();
    resting.pop_front();
    wire->detach();
  } else {
    wire = new Tripwire(real);
  }
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  wire->storage.emplace(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  wire->address = pointer.get();
  wire->device = storage.device();
  wire->context = new COWDeleterContext(pointer.move_context());
  wire->armed = true;
  wire->writers_served = 0;
  shares_of(*wire->context) += kPretendedOwners;
  storage.set_allocator(wire);
  storage.set_data_ptr_noswap({wire->address, wire->context, &c10::impl::cow::cow_deleter, wire->device});
}

void disarm(c10::StorageImpl& storage) {
  Tripwire* wire = tripwire_of(storage);
  if (!wire || !wire->armed || wire->storage->_unsafe_get_target() != &storage) {
    return;
  }
  wire->rest();
  if (storage.data_ptr().get_context() != wire->context || wire->writers_waiting() < 0) {
    wire->detach();
  } else if (wire->writers_waiting() == 0) {
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap(wire->hand_over());
    storage.set_allocator(wire->real);
  }
}

#endif

} // namespace eagerlayout
