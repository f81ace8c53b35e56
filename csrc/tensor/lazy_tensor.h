// The read barrier: tensors whose bytes appear when something asks for them.
#pragma once

#include "base/policy.h"
#include "fusion/siblings.h"

namespace eagerlayout {

// What the aliases of one result share. It is a BackendMeta because `p.data = t` copies t's fields without a
// virtual call on t, but does clone that.
//
// Invariant: while `node` is set, the program has never had `storage`'s memory, and the storage stands for
// the node's value laid out densely with `strides`. Once `node` is null the cell is plain, for good.
struct LazyStorage final : c10::BackendMeta, ValueHolder, Pooled<LazyStorage> {
  LazyStorage(NodePtr value, IntArrayRef strides, const Policy& policy);
  ~LazyStorage() override;
  void release_resources() override;
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>& self) const override;

  // Gives the storage a new value, or describes the old one in another shape. Needs the Lock.
  void bind(NodePtr value, IntArrayRef value_strides);
  // The same for a write by the program, which it has yet to synchronise with.
  void write(NodePtr value, IntArrayRef value_strides, const Policy& writer);
  // Makes the cell plain.
  void materialise(const char* reason);
  // Takes it off the list that flushes go through, until it is bound again. Needs the Lock.
  void settle();

  Dims strides;
  c10::Storage storage;
  // Mirrors `node`, for a test without the Lock.
  std::atomic<bool> plain = false;
  // That of the last write.
  const Policy* policy;
  // Its place in one of the lists in `Cells`, unless it is plain.
  LazyStorage** list = nullptr;
  LazyStorage* newer = nullptr;
  LazyStorage* older = nullptr;
  int64_t bound_at = 0;
  // The count of `synchronisations` at the last write().
  int64_t written_at = 0;

 private:
  // Returns the count of `synchronisations` when the data was last moved. Needs the Lock.
  int64_t fill_storage(const char* reason);
};

struct LazyStorages {
  // Each list runs from the last cell bound to the first. A flush looks only at the first list, so that it
  // costs the same however many results the program keeps.
  LazyStorage* pending = nullptr;
  LazyStorage* settled = nullptr;
  // Counts the ops that were recorded.
  int64_t clock = 0;
};
inline LazyStorages lazy_storages;

// Whether the tensor has a cell that is not plain. Without the Lock, that may stop being so at any time.
bool has_lazy_storage(const at::Tensor& tensor);

// For a tensor that has a cell. Needs the Lock.
bool is_another_threads(const at::Tensor& tensor);

// The tensor's cell, or null if it is plain. Needs the Lock.
LazyStorage* lazy_storage_of(const at::Tensor& tensor);

// A new tensor for `value`, which the program sees with `strides`. Needs the Lock.
at::Tensor make_lazy(NodePtr value, IntArrayRef strides, const Policy& policy);

// Another tensor that shares `base`'s cell.
at::Tensor make_alias(const at::Tensor& base, Strided geometry, int64_t offset);

// Turns `view`, a plain tensor on the storage of `base`'s cell, into an alias that shares the cell.
at::Tensor make_alias(const at::Tensor& base, const at::Tensor& view);

// A plain tensor with the same geometry and storage, which may have no memory: for ops that read metadata.
at::Tensor metadata_only(const at::Tensor& tensor);

// The same plain data in a tensor that autograd can save without calling the mode's Python handler.
at::Tensor cheap_to_save(const at::Tensor& tensor);

// Makes the tensor plain and its storage safe to write to.
void escape(const at::Tensor& tensor, const char* reason);

// Whether a buffer of the storage's value is in a layout other than the visible one.
bool is_in_other_layout(const Node& buffer, const LazyStorage& lazy);

// Puts the value in memory of its own with `strides`. The storage stays lazy. Needs the Lock.
Location store_as(LazyStorage& lazy, IntArrayRef strides);
// Puts the cell's value in memory in the visible layout. The cell stays lazy.
Location store_visibly(LazyStorage& lazy, const char* reason);

// Where it lies, if that would take no work.
std::optional<Location> locate_visibly(LazyStorage& lazy);

} // namespace eagerlayout
