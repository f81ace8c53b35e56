#include "eval/writes.h"

#include "base/limits.h"
#include "eval/evaluate.h"
#include "ir/pending_writes.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

// A parameter, its gradient, three tensors of an optimizer's state, and a moving average.
constexpr size_t kMaxWritesPerKernel = 6;

using WriteGroup = c10::SmallVector<size_t, kMaxWritesPerKernel>;

// Puts writes of one shape in one kernel if they share an operand, as an optimizer's state and its parameter
// do.
class Grouping {
 public:
  std::vector<WriteGroup> run() && {
    for (size_t write = 0; write < pending_writes.all.size(); ++write) {
      groups_.push_back({write});
      group_of_.push_back(write);
      visit(*pending_writes.all[write].value, write);
    }
    std::erase_if(groups_, [](const WriteGroup& group) { return group.empty(); });
    return std::move(groups_);
  }

 private:
  void visit(Node& node, size_t write) {
    const Node& value = *pending_writes.all[write].value;
    if (node.sizes != value.sizes || &node.lane != &value.lane) {
      return;
    }
    if (std::exchange(node.numbered_in, walk_) == walk_) {
      return merge(group_of_[node.number], group_of_[write]);
    }
    node.number = write;
    for (const NodePtr& input : node.inputs) {
      visit(*input, write);
    }
  }

  void merge(size_t kept, size_t emptied) {
    const auto policy_of = [&](size_t group) { return pending_writes.all[groups_[group][0]].policy; };
    if (kept != emptied && groups_[kept].size() + groups_[emptied].size() <= kMaxWritesPerKernel &&
        policy_of(kept) == policy_of(emptied)) {
      for (const size_t write : std::exchange(groups_[emptied], {})) {
        groups_[kept].push_back(write);
        group_of_[write] = kept;
      }
    }
  }

  std::vector<WriteGroup> groups_;
  std::vector<size_t> group_of_;
  // It numbers each node with the first write that reads it.
  const uint64_t walk_ = begin_walk();
};

void perform_group(const WriteGroup& group, bool store_live, Batch& batch) {
  c10::SmallVector<Root, kMaxWritesPerKernel> roots;
  for (const size_t index : group) {
    PendingWrite& write = pending_writes.all[index];
    write.destination.borrowed->read_hook = write.hook.get();
    roots.push_back({write.value, std::nullopt, &write.destination});
  }
  const Policy& policy = *pending_writes.all[group[0]].policy;
  evaluate({.roots = roots, .store_live = store_live, .are_pending_writes = true}, policy, batch);
}

// For after an error, usually of memory. ATen needs temporaries where a kernel needs none, so this waits for
// the kernels. A write that still fails depends on a value that cannot be computed. Eager would have raised
// at that value's op and never reached the write, so it is given up. Returns whether all could be made.
bool perform_or_abandon_each() {
  thread_state.waits_for_kernels = true;
  const auto done = c10::make_scope_exit([] { thread_state.waits_for_kernels = false; });
  bool made_all = true;
  for (size_t index = 0; index < pending_writes.all.size(); ++index) {
    try {
      Batch batch;
      if (pending_writes.all[index].value) {
        perform_group({index}, /*store_live=*/false, batch);
      }
      batch.finish();
    } catch (const c10::Error&) {
      end_write(*pending_writes.all[index].destination.borrowed);
      made_all = false;
    }
  }
  return made_all;
}

void perform() {
  perform_writes(false);
}

} // namespace

bool can_defer_write(const at::Tensor& tensor) {
  BorrowedStorage& borrowed = record_of(tensor);
  return pending_write_to(borrowed, tensor) || hook_for_late_write(tensor, borrowed);
}

void defer_write(const at::Tensor& tensor, NodePtr value, const Policy& policy) {
  if (value->is_buffer() || value->holders > 0 || value->is_written_later) {
    value = make_copy(std::move(value));
  }
  BorrowedStorage& borrowed = record_of(tensor);
  if (PendingWrite* earlier = pending_write_to(borrowed, tensor)) {
    earlier->value->is_written_later = false;
    value->is_written_later = value->awaits_write = true;
    earlier->value = std::move(value);
    earlier->policy = &policy;
    return;
  }
  borrowed_storage_of(tensor);
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  c10::intrusive_ptr<ReadHook> hook;
  if (hook_for_late_write(tensor, borrowed)) {
    hook = c10::intrusive_ptr<ReadHook>::reclaim_copy(borrowed.read_hook);
  }
  if (can_protect(borrowed, *storage.unsafeGetStorageImpl())) {
    protect(borrowed, *storage.unsafeGetStorageImpl());
  } else {
    // Ends torch's own copy-on-write.
    storage.mutable_data();
  }
  c10::SmallVector<NodePtr, 4> readers(borrowed.readers.begin(), borrowed.readers.end());
  for (const NodePtr& reader : readers) {
    forget_weights_made_from(*reader);
  }
  Operand destination = private_operand(tensor);
  destination.borrowed = &borrowed;
  const c10::Device device = value->device;
  if (value->numel > 1 && !pending_writes.are_urgent_on(device)) {
    (device.is_cuda() ? pending_writes.are_urgent_on_gpu : pending_writes.are_urgent_on_cpu) = true;
  }
  process.has_pending_cpu_writes |= device.is_cpu();
  pending_writes.are_due |= !hook;
  pending_writes.perform = &perform;
  if (hook) {
    hook->perform_write = &perform;
  }
  value->is_written_later = value->awaits_write = true;
  borrowed.pending_write = pending_writes.all.size();
  pending_writes.all.push_back(
      {std::move(value),
       std::move(destination),
       std::move(hook),
       &policy,
       device.is_cpu() ? this_thread() : nullptr});
}

void perform_due_writes() {
  if (pending_writes.are_due || std::ssize(pending_writes.all) > limits.pending_writes) {
    perform();
  }
}

void perform_writes(bool store_live) {
  const Lock lock;
  if (pending_writes.are_being_performed) {
    return;
  }
  if (std::ranges::any_of(pending_writes.all, &PendingWrite::owner)) {
    lock.make_exclusive();
  }
  pending_writes.are_being_performed = true;
  const auto done = c10::make_scope_exit([] {
    forget_finished_writes();
    pending_writes.are_being_performed = false;
  });
  try {
    Batch batch;
    for (const WriteGroup& group : Grouping().run()) {
      perform_group(group, store_live, batch);
    }
    batch.finish();
  } catch (const c10::Error&) {
    if (thread_state.ignores_errors || !perform_or_abandon_each()) {
      throw;
    }
  }
}

} // namespace eagerlayout
