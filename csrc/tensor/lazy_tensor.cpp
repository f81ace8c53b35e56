#include "tensor/lazy_tensor.h"

#include "base/state.h"
#include "base/tensors.h"
#include "device/free_hook.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/evaluate.h"
#include "ir/loans.h"
#include "ir/stream_sharing.h"
#include "ir/write_barrier.h"
#include "tensor/reducer.h"

namespace eagerlayout {
namespace {

using LazyStoragePtr = c10::intrusive_ptr<LazyStorage>;
using ImplPtr = c10::intrusive_ptr<c10::TensorImpl>;

// Set while LazyImpl copies its own metadata to an alias. LazyStorage::clone() must not materialise then.
thread_local bool copying_alias = false;

void leave_list(LazyStorage& lazy) {
  (lazy.newer ? lazy.newer->older : *lazy.list) = lazy.older;
  if (lazy.older) {
    lazy.older->newer = lazy.newer;
  }
  lazy.newer = lazy.older = nullptr;
}

void join_list(LazyStorage& lazy, LazyStorage*& list) {
  lazy.list = &list;
  lazy.older = std::exchange(list, &lazy);
  if (lazy.older) {
    lazy.older->newer = &lazy;
  }
}

void unlink(LazyStorage& lazy) {
  leave_list(lazy);
  waiting_sums.remove(lazy);
  lazy.node->count_holder(-1);
  lazy.node.reset();
}

class LazyImpl final : public HookedImpl, public Pooled<LazyImpl> {
 public:
  // A new tensor, with the keys that a factory would give it now.
  LazyImpl(LazyStoragePtr shared, c10::Storage storage, c10::DispatchKeySet keys, caffe2::TypeMeta dtype)
      : HookedImpl(std::move(storage), keys, dtype), lazy(std::move(shared)) {}
  // An alias, with exactly these keys.
  LazyImpl(LazyStoragePtr shared, const TensorImpl& like)
      : HookedImpl(VIEW, c10::Storage(like.unsafe_storage()), like.key_set(), like.dtype()),
        lazy(std::move(shared)) {}

  // set_() swaps the storage with no virtual call, so `lazy` applies only while the tensor still has its
  // storage.
  bool is_lazy() const {
    return lazy && !lazy->plain.load(std::memory_order_acquire) &&
        storage_.unsafeGetStorageImpl() == identity;
  }

  bool has_storage() const override {
    on_raw_access();
    return TensorImpl::has_storage();
  }
  const c10::Storage& storage() const override {
    if (is_lazy() && is_asked_by_reducer(*this)) {
      thread_state.reduced_gradient = this;
    } else {
      on_raw_access();
    }
    return TensorImpl::storage();
  }
  void shallow_copy_from(const ImplPtr& source) override {
    TensorImpl::shallow_copy_from(source);
    lazy.reset();
  }
  void release_resources() override {
    TensorImpl::release_resources();
    extra_meta_.reset();
    lazy.reset();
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
    auto alias = inference ? c10::make_intrusive<LazyImpl>(lazy, storage_, key_set_, data_type_)
                           : c10::make_intrusive<LazyImpl>(lazy, *this);
    alias->identity = identity;
    copying_alias = true;
    const auto done = c10::make_scope_exit([] { copying_alias = false; });
    copy_tensor_metadata(this, alias.get(), std::move(version), allow_changes);
    return alias;
  }

  void attach() {
    identity = storage_.unsafeGetStorageImpl();
    set_backend_meta(lazy);
  }

  LazyStoragePtr lazy;
  // The StorageImpl of `lazy`, which keeps it alive until it becomes plain.
  const c10::StorageImpl* identity = nullptr;

 private:
  void on_raw_access() const {
    if (C10_LIKELY(!is_lazy())) {
      return wait_for_write();
    }
    if (thread_state.only_notes_address) {
      return;
    }
    const bool is_covered = active_policy() || thread_state.current_op;
    lazy->materialise(is_covered ? "its memory was asked for" : "it was used outside the block");
    // The interceptor takes the mode off the stack while an op runs. So if the mode is on, the caller is not
    // an op, and may keep the address.
    if (active_policy()) {
      mark_escaped(storage_);
      drain_queues("native code took an address");
    }
  }
};

struct PooledStorage final : HookedStorage, Pooled<PooledStorage> {
  using HookedStorage::HookedStorage;
};

const LazyImpl* lazy_impl(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  // Only this library makes the type, so its type_info has one address.
  return &typeid(*impl) == &typeid(LazyImpl) ? static_cast<const LazyImpl*>(impl) : nullptr;
}

// An alias of `base` with the dispatch keys and dtype of `like`.
at::Tensor alias_like(const at::Tensor& base, const at::Tensor& like, Strided geometry, int64_t offset) {
  auto impl = c10::make_intrusive<LazyImpl>(lazy_impl(base)->lazy, *like.unsafeGetTensorImpl());
  impl->set_sizes_and_strides(geometry.sizes, geometry.strides, offset);
  impl->attach();
  return at::Tensor(std::move(impl));
}

c10::DispatchKeySet backend_keys(c10::Device device) {
  return c10::DispatchKeySet(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
}

// Like locate_as(), but only for a buffer that is exactly what eager would have allocated: not borrowed, and
// not part of something larger. An op reads this memory without the Lock, and may look at its offset and
// extent.
std::optional<Location> locate_own(Node& node, IntArrayRef strides) {
  std::optional<Location> location = locate_as(node, strides);
  const bool own = location && location->buffer->is_private() && location->offset == 0 &&
      static_cast<int64_t>(location->buffer->storage.nbytes()) == node.bytes();
  return own ? location : std::nullopt;
}

} // namespace

LazyStorage::LazyStorage(NodePtr value, IntArrayRef value_strides, const Policy& policy)
    : ReadHook(value->device),
      ValueHolder{.node = {}, .owner = value->device.is_cpu() ? this_thread() : nullptr},
      storage(
          c10::make_intrusive<PooledStorage>(
              c10::StorageImpl::use_byte_size_t(),
              value->bytes(),
              c10::DataPtr(nullptr, value->device),
              allocator_of(value->device.type()),
              true)) {
  write(std::move(value), value_strides, policy);
}

LazyStorage::~LazyStorage() {
  release_resources();
}

void LazyStorage::release_resources() {
  if (!plain.load(std::memory_order_acquire)) {
    Lock lock;
    if (node) {
      unlink(*this);
    }
    plain = true;
  }
}

c10::intrusive_ptr<c10::BackendMeta> LazyStorage::clone(
    const c10::intrusive_ptr<c10::BackendMeta>& self) const {
  if (copying_alias) {
    return self;
  }
  const_cast<LazyStorage*>(this)->materialise("assignment to .data");
  return ReadHook::clone(self);
}

void LazyStorage::bind(NodePtr value, IntArrayRef value_strides) {
  if (value->borrowed || value->is_written_later) {
    value = make_copy(std::move(value));
  }
  strides = Dims(value_strides);
  value->count_holder(+1);
  if (node) {
    unlink(*this);
  }
  node = std::move(value);
  join_list(*this, node->is_buffer() ? lazy_storages.settled : lazy_storages.pending);
  bound_at = lazy_storages.clock;
  if (node->waits) {
    waiting_sums.add(*this, bound_at);
  }
}

void LazyStorage::write(NodePtr value, IntArrayRef value_strides, const Policy& writer) {
  policy = &writer;
  bind(std::move(value), value_strides);
  written_at = node->lane.synchronisations;
  backward_passes = process.backward_passes.load(std::memory_order_relaxed);
}

void LazyStorage::settle() {
  leave_list(*this);
  join_list(*this, lazy_storages.settled);
}

bool LazyStorage::is_only_holder_of(const Node& buffer) const {
  const Node* holder = node.get();
  while (holder != &buffer && holder->inputs[0]->owners == 1) {
    holder = holder->inputs[0].get();
  }
  return holder == &buffer && node->owners == 1 && buffer.is_private() && buffer.storage.use_count() == 1;
}

LazyStorage::Filled LazyStorage::fill_storage(const char* reason) {
  const c10::Device device = node->device;
  const QueueScope on_queue(node->lane);
  const std::optional<Location> stored = locate_visibly(*this);
  const Location location = stored ? *stored : store_visibly(*this, reason);
  Node& buffer = *location.buffer;
  // A resize_() that bypasses the interceptor reaches the storage with no virtual call, and may have
  // allocated.
  const bool allocated = storage.data() != nullptr;
  if (!allocated && is_only_holder_of(buffer) && location.offset == 0 &&
      buffer.storage.nbytes() == storage.nbytes()) {
    Queue::of(device).resolve(*buffer.storage.unsafeGetStorageImpl());
    storage.set_data_ptr_noswap(take_memory(*buffer.storage.unsafeGetStorageImpl()));
    return {buffer.stored_at, {&buffer.lane, buffer.epoch}};
  }
  if (!allocated) {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  }
  const int64_t count = std::min<int64_t>(node->numel, storage.nbytes() / c10::elementSize(node->dtype));
  const at::Tensor source = tensor_at({&buffer, {1}, location.offset}, count);
  Queue::of(device).issue(
      LibraryCall{[&] { make_tensor(storage, node->dtype, {count, 1}, 0).copy_(source); }});
  return {node->lane.synchronisations, mark_work(node->lane)};
}

void LazyStorage::materialise(const char* reason) {
  Mark awaited;
  {
    const Lock lock;
    belongs_to_another_thread() ? lock.make_exclusive() : lock.allow_pauses();
    if (!node) {
      return;
    }
    const auto [synchronisations, filled] = fill_storage(reason);
    // If the program synchronised after it wrote the tensor but before the data was ready, it may use the
    // tensor on any stream without waiting. The host must then wait for it.
    if (std::max<int64_t>(synchronisations, filled.lane->last_unflushed) > written_at) {
      awaited = latest_mark(*filled.lane);
    }
    note_filled(storage, filled);
    become_plain();
    follow(filled);
  }
  finish(awaited);
}

void LazyStorage::abandon() {
  try {
    const QueueScope on_queue(node->lane);
    if (!storage.data()) {
      storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
    }
  } catch (const c10::Error&) {
    storage.set_nbytes(0);
  }
  become_plain();
}

void LazyStorage::become_plain() {
  unlink(*this);
  storage = {};
  plain.store(true, std::memory_order_release);
}

// A lazy storage whose last tensor is being destroyed on another thread is still listed, since its destructor
// waits for the Lock. Making one plain may drop or bind any other.
void make_each_plain(Lanes lanes, c10::function_ref<void(LazyStorage&)> make_plain) {
  for (LazyStorage** list : {&lazy_storages.pending, &lazy_storages.settled}) {
    const auto move = [](LazyStorage& lazy, LazyStorage*& to) {
      leave_list(lazy);
      join_list(lazy, to);
    };
    LazyStorage* passed_over = nullptr;
    const auto put_back = c10::make_scope_exit([&] {
      while (passed_over) {
        move(*passed_over, *list);
      }
    });
    while (LazyStorage* lazy = *list) {
      lanes(lazy->node->lane) ? make_plain(*lazy) : move(*lazy, passed_over);
    }
  }
}

bool has_lazy_storage(const at::Tensor& tensor) {
  const LazyImpl* impl = lazy_impl(tensor);
  return impl && impl->is_lazy();
}

bool is_another_threads(const at::Tensor& tensor) {
  return lazy_impl(tensor)->lazy->belongs_to_another_thread();
}

LazyStorage* peek_lazy_storage(const at::Tensor& tensor) {
  return has_lazy_storage(tensor) ? lazy_impl(tensor)->lazy.get() : nullptr;
}

LazyStorage* lazy_storage_of(const at::Tensor& tensor) {
  if (!has_lazy_storage(tensor)) {
    return nullptr;
  }
  LazyStorage& lazy = *lazy_impl(tensor)->lazy;
  if (lazy.storage.data() || static_cast<int64_t>(lazy.storage.nbytes()) != lazy.node->bytes() ||
      lazy.node->dtype != tensor.scalar_type()) {
    lazy.materialise("the storage was resized");
    return nullptr;
  }
  return &lazy;
}

at::Tensor make_lazy(NodePtr value, IntArrayRef strides, const Policy& policy) {
  auto lazy = c10::make_intrusive<LazyStorage>(std::move(value), strides, policy);
  const Node& node = *lazy->node;
  c10::Storage storage = lazy->storage;
  auto impl = c10::make_intrusive<LazyImpl>(
      std::move(lazy), std::move(storage), backend_keys(node.device), c10::scalarTypeToTypeMeta(node.dtype));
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

at::Tensor metadata_only(const at::Tensor& tensor) {
  const c10::TensorImpl& source = *tensor.unsafeGetTensorImpl();
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(source.unsafe_storage()), source.key_set(), source.dtype());
  impl->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return at::Tensor(std::move(impl));
}

at::Tensor cheap_to_save(const at::Tensor& tensor) {
  auto impl = c10::make_intrusive<LazyImpl>(LazyStoragePtr(), *tensor.unsafeGetTensorImpl());
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return at::Tensor(std::move(impl));
}

void escape(const at::Tensor& tensor, const char* reason) {
  if (has_lazy_storage(tensor)) {
    lazy_impl(tensor)->lazy->materialise(reason);
  } else {
    release(tensor.unsafeGetTensorImpl()->unsafe_storage(), reason);
  }
}

void escape_for_queued_write(const at::Tensor& tensor) {
  if (has_lazy_storage(tensor)) {
    escape(tensor, "written in place");
  } else {
    release_for_queued_write(tensor.unsafeGetTensorImpl()->unsafe_storage());
  }
}

bool is_in_other_layout(const Node& buffer, const LazyStorage& lazy) {
  return !same_layout(buffer.sizes, buffer.strides, lazy.strides);
}

void store_together(c10::ArrayRef<const LazyStorage*> storages) {
  std::vector<std::pair<Root, const Policy*>> values;
  for (const LazyStorage* lazy : storages) {
    values.emplace_back(Root{lazy->node, lazy->strides}, lazy->policy);
  }
  Batch batch;
  for (auto& value : values) {
    const auto [root, policy] = std::move(value);
    Node& node = *root.node;
    if (!node.is_batched && !node.awaits_extern && !locate(node) && policy->compiles(node.device)) {
      evaluate({.roots = root}, *policy, batch);
    }
  }
  batch.finish();
}

void store_together(c10::ArrayRef<const at::Tensor*> tensors) {
  std::vector<const LazyStorage*> storages;
  for (const at::Tensor* tensor : tensors) {
    if (const LazyStorage* lazy = peek_lazy_storage(*tensor)) {
      storages.push_back(lazy);
    }
  }
  store_together(storages);
}

Location store_as(LazyStorage& lazy, IntArrayRef strides) {
  if (!lazy.node->is_buffer() && !locate_own(*lazy.node, strides)) {
    evaluate(lazy.node, strides, *lazy.policy);
  }
  if (!locate_own(*lazy.node, strides)) {
    NodePtr copy = make_copy(lazy.node);
    evaluate(copy, strides, *lazy.policy);
    lazy.bind(std::move(copy), lazy.strides);
  }
  return *locate_as(*lazy.node, strides);
}

std::optional<Location> locate_visibly(LazyStorage& lazy) {
  return locate_own(*lazy.node, lazy.strides);
}

Location store_visibly(LazyStorage& lazy, const char* reason) {
  if (auto location = locate_visibly(lazy)) {
    return *location;
  }
  // A kernel that computes the value writes it in any layout at no extra cost.
  Node& node = *lazy.node;
  const bool copies = (node.is_buffer() && is_in_other_layout(node, lazy)) ||
      (node.from_hidden &&
       (locate(node) || node.kind == Node::Kind::Extern || !lazy.policy->compiles(node.device)));
  if (copies) {
    ++counters.restores;
    if (process.reporting) {
      report("restore", reason, node.bytes());
    }
  }
  return store_as(lazy, Dims(lazy.strides));
}

} // namespace eagerlayout
