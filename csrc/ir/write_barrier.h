// The write barrier: pending values borrow the storage of plain tensors, and get a private copy of what they
// read just before the program overwrites it.
#pragma once

#include "device/queue.h"
#include "ir/operand.h"

namespace eagerlayout {

// A plain tensor's value: that of its pending write, or else a buffer node that borrows its storage. That is
// not protected from writes until protect_borrowed() runs: most such nodes are consumed within the op that
// borrowed them, and so never pay for arming. Needs the Lock.
NodePtr borrow(const at::Tensor& tensor);

// The current lane's node for the value of a borrowed node. The storage must be armed. Needs the Lock.
NodePtr borrow_again(const Node& reader);

// Like borrow(), for a weight. A dense CPU weight that cannot be armed is compared with a private copy, its
// "mirror", instead. Unchanged contents then give the same node, and so hit the weight cache.
NodePtr borrow_weight(const at::Tensor& tensor);

// A storage's record, as it is. These need the Lock.
BorrowedStorage* find_record(c10::StorageImpl* storage);
BorrowedStorage& find_or_add_record(const c10::Storage& storage);

// Needs the Lock.
bool has_pending_write(const at::Tensor& tensor);

// The record of a plain tensor's storage, whose memory may be stale if it has a pending write. Needs the
// Lock.
BorrowedStorage& record_of(const at::Tensor& tensor);

// The same once any such write has been performed, and the tensor as an operand. Both need the Lock.
BorrowedStorage& borrowed_storage_of(const at::Tensor& tensor);
Operand plain_operand(const at::Tensor& tensor);

// Whether a write hook would see every write. It would not for memory from numpy, DLPack, a file or another
// process, which has a foreign deleter or cannot be resized.
bool can_protect(const BorrowedStorage& borrowed, const c10::StorageImpl& storage);

// The reason to report for a node of unprotectable_nodes().
const char* why_unprotectable(const Node& reader);

// Whether a write to a plain tensor may be pending or queued. If so, the tensor has its read hook from now
// on.
bool hook_for_late_write(const at::Tensor& tensor, BorrowedStorage& borrowed);

// Arms a storage of which can_protect() holds.
void protect(BorrowedStorage& borrowed, c10::StorageImpl& storage);

// Gives the chosen readers of a storage private copies, ahead of its pending write.
void snapshot_readers(BorrowedStorage& borrowed, c10::function_ref<bool(const Node&)> is_chosen);

// Notes that the storage now holds the value of its pending write, which becomes one of its readers.
void finish_write(BorrowedStorage& borrowed);

// Has the queue's prepared command use a storage, whose address is added to the argument at `position`. The
// storage is private, or else `borrowed` is its record and can_protect() holds.
void add_operand(
    Command& command,
    Queue& queue,
    c10::StorageImpl& storage,
    BorrowedStorage* borrowed,
    int position,
    bool is_written);

// The nodes that protect_borrowed() would have to copy.
c10::SmallVector<NodePtr, 4> unprotectable_nodes();

// Arms every newly borrowed storage that still has readers. If one cannot be armed, its readers get copies.
void protect_borrowed();

// Gives the storage's readers copies and disarms it, ahead of a write. Takes the Lock if there is work.
void release(const c10::Storage& storage, const char* reason, bool may_be_written = true);

// The same ahead of a write that goes through the queue, which need not wait for the commands before it. Also
// ends torch's own copy-on-write.
void release_for_queued_write(const c10::Storage& storage);

// Releases the storage and never arms it again, because the program now has its address. Returns false if it
// had escaped before.
bool mark_escaped(const c10::Storage& storage);

// Treats every GPU storage as escaped from now on. Call it once no value is pending. Needs the Lock.
void escape_gpu_memory();

// Drops the records of storages that have died.
void sweep_borrowed_storages();
// Frees only the mirrors of dead storages, at a cost that does not grow with the number of tensors.
void sweep_mirrors();

} // namespace eagerlayout
