#include "ir/write_barrier.h"

#include "base/extensions.h"
#include "base/limits.h"
#include "base/state.h"
#include "device/queue.h"
#include "device/read_hook.h"
#include "device/streams.h"
#include "device/write_hook.h"
#include "ir/loans.h"
#include "ir/pending_writes.h"
#include "ir/stream_uses.h"
#include "ir/weight_cache.h"

namespace eagerlayout {
namespace {

// Bounds borrow()'s search for a node to reuse, since one flat storage may hold all of a model's parameters.
constexpr size_t kReadersSearched = 1024;

constexpr char kAskedForOutsideOps[] = "numpy, native code or an uncovered op asked for an input's memory";
constexpr char kAddressWasTaken[] = "the program has taken an input's address";

struct BorrowedStorages {
  ska::flat_hash_map<c10::StorageImpl*, std::unique_ptr<BorrowedStorage>> by_storage;
  // The records that gained a reader while unarmed, since the last protect_borrowed().
  std::vector<BorrowedStorage*> unprotected;
  // The records that have a `mirror`.
  std::vector<BorrowedStorage*> mirrored;
  size_t next_sweep = 1024;
  bool gpu_memory_has_escaped = false;
};

void add_reader(BorrowedStorage& borrowed, Node& buffer) {
  buffer.borrowed = &borrowed;
  if (borrowed.readers.empty() && !borrowed.armed_memory) {
    immortal<BorrowedStorages>().unprotected.push_back(&borrowed);
  }
  borrowed.readers.push_back(&buffer);
}

NodePtr reader_of(
    BorrowedStorage& borrowed,
    const c10::Storage& storage,
    ScalarType dtype,
    Strided geometry,
    int64_t offset) {
  const Lane& lane = Lane::current(storage.device());
  const size_t searched = std::min(borrowed.readers.size(), kReadersSearched);
  for (Node* reader : c10::ArrayRef<Node*>(borrowed.readers).slice(0, searched)) {
    if (reader->offset == offset && reader->dtype == dtype && &reader->lane == &lane &&
        geometry.sizes.equals(reader->sizes) && geometry.strides.equals(reader->strides)) {
      return NodePtr(reader);
    }
  }
  NodePtr node = make_node(Node::Kind::Buffer, geometry.sizes, dtype, storage.device());
  node->storage = storage;
  node->strides = Dims(geometry.strides);
  node->offset = offset;
  add_reader(borrowed, *node);
  return node;
}

// A clone in which broadcast dimensions stay broadcast. Needs a QueueScope.
at::Tensor compact_copy(const at::Tensor& source) {
  at::Tensor distinct = source;
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    if (source.stride(dim) == 0) {
      distinct = distinct.narrow(dim, 0, 1);
    }
  }
  return Queue::of(source.device())
      .issue(LibraryCall{[&] { return distinct.clone(); }})
      .expand(source.sizes());
}

void snapshot(Node& reader, const char* reason) {
  if (process.reporting) {
    report("snapshot", reason, reader.bytes());
  }
  const QueueScope on_queue(reader.lane);
  const at::Tensor copy = compact_copy(tensor_at(*locate(reader), reader.sizes));
  stop_borrowing(reader);
  reader.become_buffer(copy.storage(), copy.strides(), 0);
}

// Ends the borrowing of a storage: drops the cached weights made from it, and gives each reader that is still
// needed a private copy, a "snapshot".
void copy_for_readers(BorrowedStorage& borrowed, const char* reason, bool may_be_written = true) {
  if (borrowed.pending_write >= 0) {
    perform_pending_writes();
  }
  end_loan(borrowed);
  const c10::SmallVector<Node*, 4> readers(borrowed.readers.begin(), borrowed.readers.end());
  c10::SmallVector<NodePtr, 4> alive;
  for (Node* reader : readers) {
    alive.push_back(NodePtr(reader));
  }
  for (const NodePtr& reader : alive) {
    forget_weights_made_from(*reader);
  }
  for (const NodePtr& reader : alive) {
    if (reader->owners > 1 && reader->borrowed) {
      snapshot(*reader, reason);
    }
  }
  follow_uses(borrowed, may_be_written);
}

// Recovers from a resize that the barrier could not see.
void check_memory(BorrowedStorage& borrowed, const c10::Storage& storage) {
  if (borrowed.armed_memory &&
      (borrowed.armed_memory != storage.data() || !may_be_armed(*storage.unsafeGetStorageImpl()) ||
       !storage.resizable())) {
    copy_for_readers(borrowed, "the storage was resized");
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

void before_write(c10::StorageImpl& storage) {
  BorrowedStorage* borrowed = find_record(&storage);
  if (!borrowed) {
    return;
  }
  // The hook is one-shot, so the storage counts as disarmed from here on, unless a snapshot fails.
  const void* memory = std::exchange(borrowed->armed_memory, nullptr);
  try {
    copy_for_readers(*borrowed, thread_state.current_op ? "written in place" : kAskedForOutsideOps);
  } catch (...) {
    borrowed->armed_memory = memory;
    throw;
  }
  // The interceptor pops our mode while an op runs. If the mode is still on the stack, the pointer was
  // requested outside any op, by code that may keep it.
  if (active_policy()) {
    borrowed->escaped = true;
    Queue::drain_all("native code took an address");
  }
}

bool has_escaped(const BorrowedStorage& borrowed, const c10::StorageImpl& storage) {
  return borrowed.escaped ||
      (immortal<BorrowedStorages>().gpu_memory_has_escaped && storage.device().is_cuda());
}

} // namespace

BorrowedStorage* find_record(c10::StorageImpl* storage) {
  auto& table = immortal<BorrowedStorages>().by_storage;
  const auto found = table.find(storage);
  return found == table.end() ? nullptr : found->second.get();
}

BorrowedStorage& find_or_add_record(const c10::Storage& storage) {
  if (BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl())) {
    return *borrowed;
  }
  auto& borrowed_storages = immortal<BorrowedStorages>();
  if (borrowed_storages.by_storage.size() >= borrowed_storages.next_sweep) {
    sweep_borrowed_storages();
  }
  return *(
      borrowed_storages.by_storage[storage.unsafeGetStorageImpl()] =
          std::make_unique<BorrowedStorage>(storage));
}

void snapshot_readers(BorrowedStorage& borrowed, c10::function_ref<bool(const Node&)> is_chosen) {
  c10::SmallVector<NodePtr, 4> chosen;
  for (Node* reader : borrowed.readers) {
    if (is_chosen(*reader)) {
      chosen.emplace_back(reader);
    }
  }
  for (const NodePtr& reader : chosen) {
    forget_weights_made_from(*reader);
  }
  for (const NodePtr& reader : chosen) {
    if (reader->owners > 1 && reader->borrowed) {
      snapshot(*reader, "written in place");
    }
  }
  follow_uses(borrowed, /*is_written=*/true);
}

void finish_write(BorrowedStorage& borrowed) {
  const PendingWrite& write = pending_writes.all[borrowed.pending_write];
  note_use(borrowed, write.value->lane, /*is_written=*/true);
  if (write.hook) {
    write.hook->written = mark_work(write.value->lane);
  }
  if (Node& value = *write.value; !value.is_buffer()) {
    value.become_buffer(write.destination.storage, write.destination.strides, write.destination.offset);
    add_reader(borrowed, value);
  }
  end_write(borrowed);
}

void protect(BorrowedStorage& borrowed, c10::StorageImpl& storage) {
  if (!borrowed.armed_memory) {
    arm(storage, &before_write);
    borrowed.armed_memory = storage.data();
  }
}

bool can_protect(const BorrowedStorage& borrowed, const c10::StorageImpl& storage) {
  if (borrowed.armed_memory) {
    return true;
  }
  const c10::Allocator* allocator = allocator_of(storage.device_type());
  const c10::DataPtr& pointer = storage.data_ptr();
  return !has_escaped(borrowed, storage) && storage.resizable() && real_allocator(storage) == allocator &&
      pointer.get_deleter() == allocator->raw_deleter() && pointer.get_context() == pointer.get() &&
      !may_be_armed(storage) && can_arm();
}

const char* why_unprotectable(const Node& reader) {
  const c10::StorageImpl& storage = *reader.storage.unsafeGetStorageImpl();
  if (!can_arm()) {
    return "this system does not let writes to an input be watched";
  }
  if (may_be_armed(storage)) {
    return "an input is copy-on-write";
  }
  const bool is_torchs =
      storage.resizable() && real_allocator(storage) == allocator_of(storage.device_type());
  return is_torchs && has_escaped(*reader.borrowed, storage)
      ? kAddressWasTaken
      : "an input's memory belongs to a file, numpy or another owner";
}

bool hook_for_late_write(const at::Tensor& tensor, BorrowedStorage& borrowed) {
  c10::StorageImpl& storage = *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (thread_state.writes_bucket) {
    borrowed.is_bucket = process.has_bucket_writes = true;
  }
  const bool sees_every_read = can_protect(borrowed, storage) &&
      (thread_state.writes_bucket || count_tensors(borrowed, storage) == 1) &&
      !extension_may_keep_addresses();
  borrowed.read_hook = sees_every_read ? hook_reads(tensor) : nullptr;
  return borrowed.read_hook;
}

void add_operand(
    Command& command,
    Queue& queue,
    c10::StorageImpl& storage,
    BorrowedStorage* borrowed,
    int position,
    bool is_written) {
  if (borrowed) {
    protect(*borrowed, storage);
    lend(*borrowed, queue, is_written);
    command.arguments[position] += reinterpret_cast<int64_t>(storage.data());
  } else {
    command.pointers.push_back({share_memory(storage), position, is_written});
    command.pointers.back().block->last_use = queue.next_ticket();
  }
}

bool has_pending_write(const at::Tensor& tensor) {
  if (!pending_writes.any()) {
    return false;
  }
  const BorrowedStorage* borrowed =
      find_record(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  return borrowed && borrowed->pending_write >= 0;
}

Operand plain_operand(const at::Tensor& tensor) {
  BorrowedStorage& borrowed = borrowed_storage_of(tensor);
  Operand operand = private_operand(tensor);
  operand.borrowed = &borrowed;
  return operand;
}

BorrowedStorage& record_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  BorrowedStorage& borrowed = find_or_add_record(storage);
  check_memory(borrowed, storage);
  return borrowed;
}

BorrowedStorage& borrowed_storage_of(const at::Tensor& tensor) {
  BorrowedStorage& borrowed = record_of(tensor);
  if (borrowed.pending_write >= 0) {
    perform_pending_writes();
  }
  return borrowed;
}

NodePtr borrow(const at::Tensor& tensor) {
  BorrowedStorage& borrowed = record_of(tensor);
  if (const PendingWrite* write = pending_write_to(borrowed, tensor);
      write && write->value->depth < limits.chain_depth) {
    return write->value;
  }
  if (borrowed.pending_write >= 0) {
    perform_pending_writes();
  }
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return reader_of(
      borrowed, storage, tensor.scalar_type(), {tensor.sizes(), tensor.strides()}, tensor.storage_offset());
}

NodePtr borrow_again(const Node& reader) {
  return reader_of(
      *reader.borrowed, reader.storage, reader.dtype, {reader.sizes, reader.strides}, reader.offset);
}

NodePtr borrow_weight(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  BorrowedStorage& borrowed = borrowed_storage_of(tensor);
  if (!tensor.is_cpu() || !tensor.is_non_overlapping_and_dense() ||
      can_protect(borrowed, *storage.unsafeGetStorageImpl())) {
    return borrow(tensor);
  }
  if (NodePtr mirror = borrowed.mirror; mirror && has_same_contents(*mirror, tensor)) {
    return mirror;
  }
  const QueueScope on_queue(Lane::current(c10::kCPU));
  NodePtr copy = make_buffer(compact_copy(tensor));
  // The record counts as a holder of the mirror.
  if (borrowed.mirror) {
    forget_weights_made_from(*borrowed.mirror);
    borrowed.mirror->count_holder(-1);
  } else {
    immortal<BorrowedStorages>().mirrored.push_back(&borrowed);
  }
  borrowed.mirror = std::move(copy);
  borrowed.mirror->count_holder(+1);
  return borrowed.mirror;
}

c10::SmallVector<NodePtr, 4> unprotectable_nodes() {
  c10::SmallVector<NodePtr, 4> nodes;
  for (const BorrowedStorage* borrowed : immortal<BorrowedStorages>().unprotected) {
    for (Node* reader : borrowed->readers) {
      if (!can_protect(*borrowed, *reader->storage.unsafeGetStorageImpl()) &&
          !contains(nodes, NodePtr(reader))) {
        nodes.push_back(NodePtr(reader));
      }
    }
  }
  return nodes;
}

void protect_borrowed() {
  auto& unprotected = immortal<BorrowedStorages>().unprotected;
  while (!unprotected.empty()) {
    BorrowedStorage& borrowed = *unprotected.back();
    if (!borrowed.readers.empty() && !borrowed.armed_memory) {
      const c10::Storage& storage = borrowed.readers[0]->storage;
      if (can_protect(borrowed, *storage.unsafeGetStorageImpl())) {
        protect(borrowed, *storage.unsafeGetStorageImpl());
      } else {
        copy_for_readers(borrowed, process.reporting ? why_unprotectable(*borrowed.readers[0]) : "");
      }
    }
    unprotected.pop_back();
  }
}

void release(const c10::Storage& storage, const char* reason, bool may_be_written) {
  if (storage && may_be_armed(*storage.unsafeGetStorageImpl())) {
    const Lock lock;
    lock.make_exclusive();
    if (BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl())) {
      copy_for_readers(*borrowed, reason, may_be_written);
    }
  }
}

void release_for_queued_write(const c10::Storage& storage) {
  const Lock lock;
  const BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl());
  if (!borrowed || !borrowed->loan || !borrowed->readers.empty() || borrowed->pending_write >= 0) {
    release(storage, "written in place");
    storage.mutable_data();
  }
}

bool mark_escaped(const c10::Storage& storage) {
  const Lock lock;
  BorrowedStorage& borrowed = find_or_add_record(storage);
  if (!borrowed.readers.empty() || borrowed.loan || borrowed.pending_write >= 0) {
    lock.make_exclusive();
    copy_for_readers(borrowed, kAddressWasTaken);
  }
  return !std::exchange(borrowed.escaped, true);
}

void escape_gpu_memory() {
  immortal<BorrowedStorages>().gpu_memory_has_escaped = true;
  clear_weight_cache();
}

void sweep_mirrors() {
  // The mirrors are freed after the loop, since freeing a storage may re-enter this function.
  std::vector<NodePtr> dead;
  std::erase_if(immortal<BorrowedStorages>().mirrored, [&](BorrowedStorage* borrowed) {
    if (borrowed->storage.expired()) {
      dead.emplace_back(std::move(borrowed->mirror))->count_holder(-1);
    }
    return !borrowed->mirror;
  });
}

void sweep_borrowed_storages() {
  sweep_mirrors();
  auto& borrowed_storages = immortal<BorrowedStorages>();
  std::erase_if(borrowed_storages.unprotected, [](const BorrowedStorage* borrowed) {
    return borrowed->readers.empty();
  });
  for (auto entry = borrowed_storages.by_storage.begin(); entry != borrowed_storages.by_storage.end();) {
    // The free hook of a storage that is dying on another thread has yet to read its uses.
    const bool is_dead = entry->second->storage.expired() && !entry->second->mirror &&
        (entry->second->uses.empty() || !entry->first->_mutable_data_ptr_no_checks());
    if (is_dead) {
      entry = borrowed_storages.by_storage.erase(entry);
    } else {
      ++entry;
    }
  }
  borrowed_storages.next_sweep = std::max<size_t>(1024, 2 * borrowed_storages.by_storage.size());
}

} // namespace eagerlayout
