#include "torch_headers.h"

#include "constants.h"
#include "policy.h"
#include "streams.h"
#include "tripwire.h"
#include "watch.h"

namespace eagerlayout {
namespace {

// Bounds the search for an equal reader, for storages that hold a whole model.
constexpr size_t kReadersSearched = 1024;

struct Watches {
  ska::flat_hash_map<c10::StorageImpl*, std::unique_ptr<Watch>> by_storage;
  // Those that gained a reader while unarmed, since the last protect_borrowed().
  std::vector<Watch*> unprotected;
  std::vector<Watch*> mirrored;
  size_t next_sweep = 1024;
  bool gpu_memory_is_exposed = false;
};

Watch* find_watch(c10::StorageImpl* storage) {
  auto& table = immortal<Watches>().by_storage;
  const auto found = table.find(storage);
  return found == table.end() ? nullptr : found->second.get();
}

Watch& watch_of(const c10::Storage& storage) {
  if (Watch* watch = find_watch(storage.unsafeGetStorageImpl())) {
    return *watch;
  }
  auto& watches = immortal<Watches>();
  if (watches.by_storage.size() >= watches.next_sweep) {
    sweep_watches();
  }
  return *(watches.by_storage[storage.unsafeGetStorageImpl()] = std::make_unique<Watch>(storage));
}

// Memory from numpy, DLPack, a file or another process has a foreign deleter or cannot be resized.
bool can_watch(const Watch& watch, const c10::Storage& storage) {
  if (watch.armed_memory) {
    return true;
  }
  const c10::Allocator* allocator = allocator_of(storage.device_type());
  const c10::DataPtr& pointer = storage.data_ptr();
  const bool exposed =
      watch.exposed || (immortal<Watches>().gpu_memory_is_exposed && storage.device().is_cuda());
  return !exposed && storage.resizable() && real_allocator(*storage.unsafeGetStorageImpl()) == allocator &&
      pointer.get_deleter() == allocator->raw_deleter() && pointer.get_context() == pointer.get() &&
      !may_be_armed(*storage.unsafeGetStorageImpl());
}

at::Tensor compact_copy(const at::Tensor& source) {
  OnDefaultStream stream(source.device());
  at::Tensor distinct = source;
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    if (source.stride(dim) == 0) {
      distinct = distinct.narrow(dim, 0, 1);
    }
  }
  return distinct.clone().expand(source.sizes());
}

void copy_for_readers(Watch& watch) {
  const c10::SmallVector<Node*, 4> readers(watch.readers.begin(), watch.readers.end());
  c10::SmallVector<NodePtr, 4> alive;
  for (Node* reader : readers) {
    alive.push_back(NodePtr(reader));
  }
  for (const NodePtr& reader : alive) {
    forget_constants_of(*reader);
  }
  for (const NodePtr& reader : alive) {
    if (reader->owners > 1 && reader->watch) {
      if (reporting) {
        report("snapshot", "a pending value's input is about to change", reader->bytes());
      }
      const at::Tensor copy = compact_copy(tensor_at(*locate(*reader), reader->sizes));
      stop_borrowing(*reader);
      reader->become_buffer(copy.storage(), copy.strides(), 0);
    }
  }
}

// Recovers from a resize that the barrier could not see.
void check_memory(Watch& watch, const c10::Storage& storage) {
  if (watch.armed_memory &&
      (watch.armed_memory != storage.data() || !may_be_armed(*storage.unsafeGetStorageImpl()) ||
       !storage.resizable())) {
    copy_for_readers(watch);
  }
}

bool has_same_contents(const Node& mirror, const at::Tensor& tensor) {
  if (mirror.dtype != tensor.scalar_type() || !tensor.sizes().equals(mirror.sizes) ||
      !same_layout(mirror.sizes, mirror.strides, tensor.strides())) {
    return false;
  }
  const c10::Storage copy = mirror.storage;
  bool same = false;
  run_paused(c10::kCPU, mirror.bytes(), [&] {
    same = std::memcmp(copy.data(), tensor.const_data_ptr(), tensor.nbytes()) == 0;
  });
  return same;
}

} // namespace

Watch::Watch(const c10::Storage& watched) : storage(watched.getWeakStorageImpl()), met_at(synchronisations) {}

void on_tripped(c10::StorageImpl& storage) {
  Watch* watch = find_watch(&storage);
  if (!watch) {
    return;
  }
  // The wire is spent whatever happens to the readers, unless copying for them fails.
  const void* memory = std::exchange(watch->armed_memory, nullptr);
  try {
    copy_for_readers(*watch);
  } catch (...) {
    watch->armed_memory = memory;
    throw;
  }
  // The front takes the mode off the stack while an op runs, so this is not an op's write.
  watch->exposed |= active_policy() != nullptr;
}

NodePtr borrow(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  Watch& watch = watch_of(storage);
  check_memory(watch, storage);
  const size_t searched = std::min(watch.readers.size(), kReadersSearched);
  for (Node* reader : c10::ArrayRef<Node*>(watch.readers).slice(0, searched)) {
    if (reader->offset == tensor.storage_offset() && reader->dtype == tensor.scalar_type() &&
        tensor.sizes().equals(reader->sizes) && tensor.strides().equals(reader->strides)) {
      return NodePtr(reader);
    }
  }
  NodePtr node = make_buffer(tensor);
  node->watch = &watch;
  if (watch.readers.empty() && !watch.armed_memory) {
    immortal<Watches>().unprotected.push_back(&watch);
  }
  watch.readers.push_back(node.get());
  return node;
}

NodePtr borrow_weight(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  Watch& watch = watch_of(storage);
  check_memory(watch, storage);
  if (!tensor.is_cpu() || !tensor.is_non_overlapping_and_dense() || can_watch(watch, storage)) {
    return borrow(tensor);
  }
  if (NodePtr mirror = watch.mirror; mirror && has_same_contents(*mirror, tensor)) {
    return mirror;
  }
  NodePtr copy = make_buffer(compact_copy(tensor));
  // The watch counts as the copy's owner.
  if (watch.mirror) {
    forget_constants_of(*watch.mirror);
    watch.mirror->count_cell(-1);
  } else {
    immortal<Watches>().mirrored.push_back(&watch);
  }
  watch.mirror = std::move(copy);
  watch.mirror->count_cell(+1);
  return watch.mirror;
}

c10::SmallVector<NodePtr, 4> unwatchable_nodes() {
  c10::SmallVector<NodePtr, 4> nodes;
  for (const Watch* watch : immortal<Watches>().unprotected) {
    for (Node* reader : watch->readers) {
      if (!can_watch(*watch, reader->storage) && !contains(nodes, NodePtr(reader))) {
        nodes.push_back(NodePtr(reader));
      }
    }
  }
  return nodes;
}

void protect_borrowed() {
  auto& unprotected = immortal<Watches>().unprotected;
  while (!unprotected.empty()) {
    Watch& watch = *unprotected.back();
    if (!watch.readers.empty() && !watch.armed_memory) {
      const c10::Storage& storage = watch.readers[0]->storage;
      if (can_watch(watch, storage)) {
        arm(*storage.unsafeGetStorageImpl());
        watch.armed_memory = storage.data();
      } else {
        copy_for_readers(watch);
      }
    }
    unprotected.pop_back();
  }
}

void stop_borrowing(Node& node) {
  Watch& watch = *std::exchange(node.watch, nullptr);
  *std::find(watch.readers.rbegin(), watch.readers.rend(), &node) = watch.readers.back();
  watch.readers.pop_back();
  if (watch.readers.empty() && std::exchange(watch.armed_memory, nullptr)) {
    disarm(*node.storage.unsafeGetStorageImpl());
  }
}

bool is_abandoned(const Node& borrowed) {
  return owners_of(*borrowed.storage.unsafeGetStorageImpl()) <= std::ssize(borrowed.watch->readers);
}

void release(const c10::Storage& storage) {
  if (storage && may_be_armed(*storage.unsafeGetStorageImpl())) {
    const Lock lock;
    lock.make_exclusive();
    if (Watch* watch = find_watch(storage.unsafeGetStorageImpl())) {
      copy_for_readers(*watch);
    }
  }
}

bool mark_exposed(const c10::Storage& storage) {
  const Lock lock;
  Watch& watch = watch_of(storage);
  if (!watch.readers.empty()) {
    lock.make_exclusive();
    copy_for_readers(watch);
  }
  return !std::exchange(watch.exposed, true) && last_unflushed_synchronisation > watch.met_at;
}

void expose_gpu_memory() {
  immortal<Watches>().gpu_memory_is_exposed = true;
  clear_constants();
}

void sweep_mirrors() {
  // They die after the loop, since a dying storage may bring the runtime back here.
  std::vector<NodePtr> dead;
  std::erase_if(immortal<Watches>().mirrored, [&](Watch* watch) {
    if (watch->storage.expired()) {
      dead.emplace_back(std::move(watch->mirror))->count_cell(-1);
    }
    return !watch->mirror;
  });
}

void sweep_watches() {
  sweep_mirrors();
  auto& watches = immortal<Watches>();
  std::erase_if(watches.unprotected, [](const Watch* watch) { return watch->readers.empty(); });
  for (auto entry = watches.by_storage.begin(); entry != watches.by_storage.end();) {
    const bool is_dead = entry->second->storage.expired() && !entry->second->mirror;
    if (is_dead) {
      entry = watches.by_storage.erase(entry);
    } else {
      ++entry;
    }
  }
  watches.next_sweep = std::max<size_t>(1024, 2 * watches.by_storage.size());
}

} // namespace eagerlayout
