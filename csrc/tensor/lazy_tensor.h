// Lazy tensors and the read barrier. A lazy tensor has eager's sizes and strides, but its storage gets memory
// only when something asks for the data. Until then a node holds the value, pending or in a hidden layout.
#pragma once

#include "base/policy.h"
#include "device/read_hook.h"
#include "fusion/siblings.h"

namespace eagerlayout {

// The state that all aliases of one lazy tensor share. It is a BackendMeta because `p.data = t` copies t's
// fields without a virtual call on t, but does call clone() on its BackendMeta.
//
// Invariant: while `node` is set, the program has never had `storage`'s memory, and the storage represents
// the node's value laid out densely with `strides`. Once `node` is null the storage is plain for good.
struct LazyStorage final : ReadHook, ValueHolder, Pooled<LazyStorage> {
  LazyStorage(NodePtr value, IntArrayRef strides, const Policy& policy);
  ~LazyStorage() override;
  void release_resources() override;
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>& self) const override;

  // Gives the storage a new value, or describes the old one in another shape. Needs the Lock.
  void bind(NodePtr value, IntArrayRef value_strides);
  // Like bind(), for a write by the program. Records the policy, and that no synchronisation has followed
  // yet.
  void write(NodePtr value, IntArrayRef value_strides, const Policy& writer);
  // Puts the data in `storage`, with the visible strides, and makes every alias plain.
  void materialise(const char* reason);
  // Makes every alias plain, with uninitialised memory if there is room for any. Needs the Lock.
  void abandon();
  // Whether nothing else can read `buffer`, in which the value is located. Needs the Lock.
  bool is_only_holder_of(const Node& buffer) const;
  // Moves this to the `settled` list, which flushes skip, until it is bound again. Needs the Lock.
  void settle();

  Dims strides;
  c10::Storage storage;
  // Whether `node` is null, for a test without the Lock.
  std::atomic<bool> plain = false;
  // The policy of the last write().
  const Policy* policy;
  // Links in one of the two lists of `lazy_storages`. A plain storage is in neither.
  LazyStorage** list = nullptr;
  LazyStorage* newer = nullptr;
  LazyStorage* older = nullptr;
  // `lazy_storages.clock` at the last bind().
  int64_t bound_at = 0;
  // The lane's count of `synchronisations` at the last write().
  int64_t written_at = 0;
  // `process.backward_passes` at the last write().
  int64_t backward_passes = 0;

 private:
  // When the data was last moved: the lane's count of `synchronisations` then, and the work that moved it.
  struct Filled {
    int64_t synchronisations;
    Mark mark;
  };
  // These need the Lock.
  Filled fill_storage(const char* reason);
  void become_plain();
};

struct LazyStorages {
  // Each list runs from the most recently bound storage to the oldest. A flush walks only `pending`, so that
  // it costs the same however many computed results the program keeps.
  LazyStorage* pending = nullptr;
  LazyStorage* settled = nullptr;
  // The op clock: how many ops have committed an OpScope.
  int64_t clock = 0;
};
inline LazyStorages lazy_storages;

// Calls `make_plain`, which must do so, on each of the lanes' lazy storages. Needs an exclusive Lock.
void make_each_plain(Lanes lanes, c10::function_ref<void(LazyStorage&)> make_plain);

// Whether the tensor is still lazy. Without the Lock, it may become plain at any time.
bool has_lazy_storage(const at::Tensor& tensor);

// Whether a lazy tensor belongs to another thread: see base/lock.h. Needs the Lock.
bool is_another_threads(const at::Tensor& tensor);

// The tensor's lazy storage, or null if the tensor is plain. Materialises one whose size or dtype has changed
// behind our back. Needs the Lock.
LazyStorage* lazy_storage_of(const at::Tensor& tensor);
// The same, but never materialises.
LazyStorage* peek_lazy_storage(const at::Tensor& tensor);

// A new tensor for `value`, which the program sees with `strides`. Needs the Lock.
at::Tensor make_lazy(NodePtr value, IntArrayRef strides, const Policy& policy);

// Another tensor that shares `base`'s lazy storage.
at::Tensor make_alias(const at::Tensor& base, Strided geometry, int64_t offset);

// The same, with the geometry and dispatch keys of `view`, which is a view of metadata_only(base).
at::Tensor make_alias(const at::Tensor& base, const at::Tensor& view);

// A plain tensor with the same geometry and storage, which may have no memory: for ops that read metadata.
at::Tensor metadata_only(const at::Tensor& tensor);

// The same plain data in a tensor that autograd can save without calling the mode's Python handler.
at::Tensor cheap_to_save(const at::Tensor& tensor);

// Makes the tensor plain and its storage safe to write to.
void escape(const at::Tensor& tensor, const char* reason);

// The same for a write that goes through the queue: see release_for_queued_write().
void escape_for_queued_write(const at::Tensor& tensor);

// Whether a buffer of the storage's value is in a layout other than the visible one.
bool is_in_other_layout(const Node& buffer, const LazyStorage& lazy);

// Computes the tensors' pending values in their visible layouts, in as few launches as possible. Needs the
// Lock.
void store_together(c10::ArrayRef<const at::Tensor*> tensors);
void store_together(c10::ArrayRef<const LazyStorage*> storages);

// Puts the value in a private buffer with `strides`. The storage stays lazy. Needs the Lock.
Location store_as(LazyStorage& lazy, IntArrayRef strides);
// The same with the visible strides. If that costs a copy, it is counted and reported with `reason`.
Location store_visibly(LazyStorage& lazy, const char* reason);

// What store_visibly() would return, if it has no work to do.
std::optional<Location> locate_visibly(LazyStorage& lazy);

} // namespace eagerlayout
