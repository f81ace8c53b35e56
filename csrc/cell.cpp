#include "torch_headers.h"

#include "cell.h"
#include "policy.h"
#include "streams.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

using CellPtr = c10::intrusive_ptr<Cell>;
using ImplPtr = c10::intrusive_ptr<c10::TensorImpl>;

// Set while we copy a tensor's metadata ourselves, which is no reason to restore it.
thread_local bool copying_alias = false;

void leave_list(Cell& cell) {
  (cell.newer ? cell.newer->older : *cell.list) = cell.older;
  if (cell.older) {
    cell.older->newer = cell.newer;
  }
  cell.newer = cell.older = nullptr;
}

void join_list(Cell& cell, Cell*& list) {
  cell.list = &list;
  cell.older = std::exchange(list, &cell);
  if (cell.older) {
    cell.older->newer = &cell;
  }
}

void unlink(Cell& cell) {
  leave_list(cell);
  cell.node->count_cell(-1);
  cell.node.reset();
}

class LazyImpl final : public c10::TensorImpl, public Recycled<LazyImpl> {
 public:
  // A new tensor, with the keys that a factory would give it now.
  LazyImpl(CellPtr shared, c10::Storage storage, c10::DispatchKeySet keys, caffe2::TypeMeta dtype)
      : TensorImpl(std::move(storage), keys, dtype), cell(std::move(shared)) {}
  // An alias, with exactly these keys.
  LazyImpl(CellPtr shared, const TensorImpl& like)
      : TensorImpl(VIEW, c10::Storage(like.unsafe_storage()), like.key_set(), like.dtype()),
        cell(std::move(shared)) {}

  // set_() swaps the storage with no virtual call, so the cell counts only while it has the same one.
  bool is_lazy() const {
    return cell && !cell->plain.load(std::memory_order_acquire) &&
        storage_.unsafeGetStorageImpl() == identity;
  }

  bool has_storage() const override {
    on_raw_access();
    return TensorImpl::has_storage();
  }
  const c10::Storage& storage() const override {
    on_raw_access();
    return TensorImpl::storage();
  }
  void shallow_copy_from(const ImplPtr& source) override {
    TensorImpl::shallow_copy_from(source);
    cell.reset();
  }
  void release_resources() override {
    TensorImpl::release_resources();
    extra_meta_.reset();
    cell.reset();
  }
  ImplPtr shallow_copy_and_detach(const c10::VariableVersion& version, bool allow_changes) const override {
    return shallow_copy_and_detach(c10::VariableVersion(version), allow_changes);
  }
  ImplPtr shallow_copy_and_detach(c10::VariableVersion&& version, bool allow_changes) const override {
    // A subclass or another mode must see the detach, as it would for any tensor.
    if (is_python_dispatch() || (c10::impl::dispatch_mode_enabled() && !only_our_mode())) {
      return TensorImpl::shallow_copy_and_detach(std::move(version), allow_changes);
    }
    // As in torch, an inference tensor's alias gets a version counter if it is made outside inference mode.
    const bool inference = !key_set_.has_any(c10::inplace_or_view_ks);
    auto alias = inference ? c10::make_intrusive<LazyImpl>(cell, storage_, key_set_, data_type_)
                           : c10::make_intrusive<LazyImpl>(cell, *this);
    alias->identity = identity;
    copying_alias = true;
    const auto done = c10::make_scope_exit([] { copying_alias = false; });
    copy_tensor_metadata(this, alias.get(), std::move(version), allow_changes);
    return alias;
  }

  void attach() {
    identity = storage_.unsafeGetStorageImpl();
    set_backend_meta(cell);
  }

  CellPtr cell;
  // The cell's storage, which the cell keeps alive for as long as this matters.
  const c10::StorageImpl* identity = nullptr;

 private:
  void on_raw_access() const {
    if (C10_LIKELY(!is_lazy())) {
      return;
    }
    cell->restore("raw access");
    // The front takes the mode off the stack while an op runs, so with the mode on this is not an op's
    // access.
    if (active_policy()) {
      mark_exposed(storage_);
    }
  }
};

struct CellStorage final : c10::StorageImpl, Recycled<CellStorage> {
  using StorageImpl::StorageImpl;
};

const LazyImpl* lazy_impl(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  // Only this library makes the type, so its type_info has one address.
  return &typeid(*impl) == &typeid(LazyImpl) ? static_cast<const LazyImpl*>(impl) : nullptr;
}

// It has the keys of `like`.
at::Tensor alias_like(const at::Tensor& base, const at::Tensor& like, Strided geometry, int64_t offset) {
  auto impl = c10::make_intrusive<LazyImpl>(lazy_impl(base)->cell, *like.unsafeGetTensorImpl());
  impl->set_sizes_and_strides(geometry.sizes, geometry.strides, offset);
  impl->attach();
  return at::Tensor(std::move(impl));
}

c10::DispatchKeySet backend_keys(c10::Device device) {
  return c10::DispatchKeySet(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
}

} // namespace

Cell::Cell(NodePtr value, IntArrayRef value_strides, const Policy& policy)
    : storage(
          c10::make_intrusive<CellStorage>(
              c10::StorageImpl::use_byte_size_t(),
              value->bytes(),
              c10::DataPtr(nullptr, value->device),
              allocator_of(value->device.type()),
              true)),
      owner(value->device.is_cpu() ? this_thread() : nullptr) {
  write(std::move(value), value_strides, policy);
}

Cell::~Cell() {
  release_resources();
}

void Cell::release_resources() {
  if (!plain.load(std::memory_order_acquire)) {
    Lock lock;
    if (node) {
      unlink(*this);
    }
    plain = true;
  }
}

c10::intrusive_ptr<c10::BackendMeta> Cell::clone(const c10::intrusive_ptr<c10::BackendMeta>& self) const {
  if (copying_alias) {
    return self;
  }
  const_cast<Cell*>(this)->restore("assignment to .data");
  return {};
}

void Cell::bind(NodePtr value, IntArrayRef value_strides) {
  if (value->watch) {
    value = make_copy(std::move(value));
  }
  strides = Dims(value_strides);
  value->count_cell(+1);
  if (node) {
    unlink(*this);
  }
  node = std::move(value);
  join_list(*this, node->is_buffer() ? cells.settled : cells.pending);
  bound_at = cells.clock;
  if (node->waits) {
    cells.waiting_since = std::min(cells.waiting_since, bound_at);
  }
}

void Cell::write(NodePtr value, IntArrayRef value_strides, const Policy& writer) {
  policy = &writer;
  bind(std::move(value), value_strides);
  written_at = synchronisations;
}

void Cell::settle() {
  leave_list(*this);
  join_list(*this, cells.settled);
}

int64_t Cell::fill_storage(const char* reason) {
  const c10::Device device = node->device;
  OnDefaultStream stream(device);
  const std::optional<Location> stored = locate_visibly(*this);
  const Location location = stored ? *stored : store_visibly(*this, reason);
  Node& buffer = *location.buffer;
  const Node* holder = node.get();
  while (holder != &buffer && holder->inputs[0]->owners == 1) {
    holder = holder->inputs[0].get();
  }
  // resize_() outside the front reaches the storage with no virtual call, and may have allocated.
  const bool allocated = storage.data() != nullptr;
  if (!allocated && holder == &buffer && node->owners == 1 && buffer.is_private() &&
      buffer.storage.use_count() == 1 && location.offset == 0 &&
      buffer.storage.nbytes() == storage.nbytes()) {
    storage.set_data_ptr_noswap(buffer.storage.set_data_ptr(c10::DataPtr(nullptr, device)));
    return buffer.stored_at;
  }
  if (!allocated) {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  }
  const int64_t count = std::min<int64_t>(node->numel, storage.nbytes() / c10::elementSize(node->dtype));
  make_tensor(storage, node->dtype, {count, 1}, 0).copy_(tensor_at({&buffer, {1}, location.offset}, count));
  return synchronisations;
}

void Cell::restore(const char* reason) {
  std::optional<c10::Device> awaited;
  {
    const Lock lock;
    belongs_to_another_thread() ? lock.make_exclusive() : lock.allow_pauses();
    if (!node) {
      return;
    }
    // The program may take the tensor for finished, and use it on any stream without waiting.
    if (std::max<int64_t>(fill_storage(reason), last_unflushed_synchronisation) > written_at) {
      awaited = node->device;
    }
    unlink(*this);
    storage = {};
    plain.store(true, std::memory_order_release);
  }
  if (awaited) {
    finish_deferred_work(*awaited);
  }
}

bool has_cell(const at::Tensor& tensor) {
  const LazyImpl* impl = lazy_impl(tensor);
  return impl && impl->is_lazy();
}

bool is_another_threads(const at::Tensor& tensor) {
  return lazy_impl(tensor)->cell->belongs_to_another_thread();
}

Cell* cell_of(const at::Tensor& tensor) {
  if (!has_cell(tensor)) {
    return nullptr;
  }
  Cell& cell = *lazy_impl(tensor)->cell;
  if (cell.storage.data() || static_cast<int64_t>(cell.storage.nbytes()) != cell.node->bytes() ||
      cell.node->dtype != tensor.scalar_type()) {
    cell.restore("the storage was resized");
    return nullptr;
  }
  return &cell;
}

at::Tensor make_lazy(NodePtr value, IntArrayRef strides, const Policy& policy) {
  auto cell = c10::make_intrusive<Cell>(std::move(value), strides, policy);
  const Node& node = *cell->node;
  c10::Storage storage = cell->storage;
  auto impl = c10::make_intrusive<LazyImpl>(
      std::move(cell), std::move(storage), backend_keys(node.device), c10::scalarTypeToTypeMeta(node.dtype));
  impl->set_sizes_and_strides(node.sizes, strides);
  impl->attach();
  return at::Tensor(std::move(impl));
}

at::Tensor make_alias(const at::Tensor& base, Strided geometry, int64_t offset) {
  return alias_like(base, base, geometry, offset);
}

at::Tensor make_alias(const at::Tensor& base, const at::Tensor& view) {
  return alias_like(base, view, {view.sizes(), view.strides()}, view.storage_offset());
}

at::Tensor shell_of(const at::Tensor& tensor) {
  const c10::TensorImpl& source = *tensor.unsafeGetTensorImpl();
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(source.unsafe_storage()), source.key_set(), source.dtype());
  impl->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return at::Tensor(std::move(impl));
}

at::Tensor cheap_to_save(const at::Tensor& tensor) {
  auto impl = c10::make_intrusive<LazyImpl>(CellPtr(), *tensor.unsafeGetTensorImpl());
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return at::Tensor(std::move(impl));
}

void expose(const at::Tensor& tensor, const char* reason) {
  if (has_cell(tensor)) {
    lazy_impl(tensor)->cell->restore(reason);
  } else {
    release(tensor.unsafeGetTensorImpl()->unsafe_storage());
  }
}

} // namespace eagerlayout
