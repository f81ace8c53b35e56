// The write barrier: pending values borrow the storage of plain tensors, and get a private copy of what they
// read just before the program overwrites it.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// A buffer node for a plain tensor. It is not protected until protect_borrowed() runs: most are consumed
// within the op that borrowed them, and so never cost an arming. Needs the Lock.
NodePtr borrow(const at::Tensor& tensor);

// Like borrow(), for a weight. One that cannot be watched is compared with a copy instead, where that is
// cheap, so that the same contents give the same node.
NodePtr borrow_weight(const at::Tensor& tensor);

// The nodes that protect_borrowed() would have to copy.
c10::SmallVector<NodePtr, 4> unprotectable_nodes();

// Arms every storage that was borrowed and still has readers, or else gives the readers copies.
void protect_borrowed();

// Gives the storage's readers copies and disarms it, ahead of a write. Takes the Lock if there is work.
void release(const c10::Storage& storage);

// Releases the storage and never borrows it again. Returns whether deferred work may still be reading it,
// though the program has synchronised with the ops that asked for that work.
bool mark_escaped(const c10::Storage& storage);

// The same for every storage on a GPU, now and later, once no value is pending. Needs the Lock.
void escape_gpu_memory();

// Forgets storages that have died.
void sweep_borrowed_storages();
// Frees just their mirrors, at a cost that does not grow with the number of tensors.
void sweep_mirrors();

} // namespace eagerlayout
