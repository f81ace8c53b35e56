// The write barrier: pending values borrow the storage of plain tensors, and get a private copy of what they
// read just before the program overwrites it.
#pragma once

#include "node.h"

namespace eagerlayout {

// What the runtime remembers about a plain storage.
//
// Invariant: between calls into the runtime, a storage is armed exactly while it has readers.
struct Watch final : Recycled<Watch, Threads::UnderLock> {
  explicit Watch(const c10::Storage& watched);

  // Weak, yet it keeps the address, which is this watch's key, from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  c10::SmallVector<Node*, 2> readers;
  // The memory that was armed, or null. Resizing a storage replaces its memory without tripping.
  const void* armed_memory = nullptr;
  // The program holds a raw address, so writes cannot be seen.
  bool exposed = false;
  // The count of `synchronisations` when the runtime first met the storage.
  const int64_t met_at;
  // A private copy of a weight whose writes cannot be seen.
  NodePtr mirror;
  Backoff backoff;
};

// A buffer node for a plain tensor. It is not protected until protect_borrowed() runs: most are consumed
// within the op that borrowed them, and so never cost an arming. Needs the Lock.
NodePtr borrow(const at::Tensor& tensor);

// Like borrow(), for a weight. One that cannot be watched is compared with a copy instead, where that is
// cheap, so that the same contents give the same node.
NodePtr borrow_weight(const at::Tensor& tensor);

// The nodes that protect_borrowed() would have to copy.
c10::SmallVector<NodePtr, 4> unwatchable_nodes();

// Arms every storage that was borrowed and still has readers, or else gives the readers copies.
void protect_borrowed();

// Called by a node that dies or takes a copy.
void stop_borrowing(Node& node);

// Whether only the runtime still holds a borrowed node's storage.
bool is_abandoned(const Node& borrowed);

// Gives the storage's readers copies and disarms it, ahead of a write. Takes the Lock if there is work.
void release(const c10::Storage& storage);

// Releases the storage and never borrows it again. Returns whether deferred work may still be reading it,
// though the program has synchronised with the ops that asked for that work.
bool mark_exposed(const c10::Storage& storage);

// The same for every storage on a GPU, now and later, once no value is pending. Needs the Lock.
void expose_gpu_memory();

// Forgets storages that have died.
void sweep_watches();
// Frees just their mirrors, at a cost that does not grow with the number of tensors.
void sweep_mirrors();

} // namespace eagerlayout
