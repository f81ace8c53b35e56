#include "device/queue.h"

#include <torch/csrc/autograd/graph_task.h>

#include "base/state.h"
#include "base/tensors.h"

namespace eagerlayout {
namespace {

ByDevice<std::atomic<Queue*>> queues;

// The program may pin itself to one core at any time.
constexpr int64_t kUsesPerCoreCheck = 2048;

// The program waits for the last use of a dead buffer of this size and frees it at once, since it may go on
// to allocate as much on its own thread.
constexpr size_t kPromptlyFreedBytes = 256 << 20;

bool is_this_threads(const Command* command) {
  return !command->thread || command->thread == this_thread();
}

void note_wait(const char* reason) {
  ++counters.waits;
  if (process.reporting) {
    report("wait", reason, 0);
  }
}

// A forked child has no launch threads, and must not find torch's allocator locked by one.
void drain_before_each_fork() {
  static thread_local std::optional<Lock> lock;
  const auto unlock = [] { lock.reset(); };
  const auto drain = [] {
    lock.emplace();
    try {
      const ErrorsIgnored ignored;
      Queue::drain_all("the process forked");
    } catch (const std::exception&) {
      // The parent's next op raises it.
    }
  };
  pthread_atfork(drain, unlock, unlock);
}

} // namespace

Queue& Queue::of(c10::Device device) {
  TORCH_INTERNAL_ASSERT(device.is_cpu() || device.has_index());
  return get_or_make(queues[device], [&] { return new Queue(device); });
}

void Queue::for_each(c10::function_ref<void(Queue&)> visit) {
  for (Queue* queue : queues.all) {
    if (queue) {
      visit(*queue);
    }
  }
}

void Queue::free_spare_buffers() {
  Lane::for_each([](Lane& lane) { lane.buffers.clear(); });
}

void Queue::drain_all(const char* reason) {
  if (process.has_launch_threads && !thread_state.is_launch_thread) {
    for_each([&](Queue& queue) { queue.drain(reason); });
  }
}

void Queue::wait_for_all_queues(const char* reason) {
  if (process.has_launch_threads && !thread_state.is_launch_thread) {
    const Lock lock;
    for_each([&](Queue& queue) { queue.wait_for_all(reason); });
  }
}

void Queue::issue(const Kernel& kernel, Grid grid, Arguments& arguments) const {
  launch_kernel(kernel, kernel.handle_on(device), grid, arguments, Lane::current(device).stream);
}

void Queue::start_thread() {
  thread_ = new LaunchThread(device);
  if (!process.has_launch_threads.exchange(true)) {
    drain_before_each_fork();
  }
}

bool Queue::accepts_commands(const Policy& policy) {
  return is_queueing_ = can_queue_now(policy);
}

bool Queue::can_queue_now(const Policy& policy) {
  if (!policy.has_launch_thread || !(device.is_cuda() || process.queues_on_cpu) || process.launches_inline ||
      process.has_several_ranks || !observers_allow_queueing() || in_forked_child()) {
    return false;
  }
  if (!thread()) {
    start_thread();
  }
  if (--uses_until_core_check_ < 0) {
    uses_until_core_check_ = kUsesPerCoreCheck;
    has_spare_core_ = thread()->has_own_core() || process.queues_on_cpu;
  }
  if (C10_UNLIKELY(thread()->is_stalled())) {
    free_spare_buffers();
    if (owes_error() || !thread()->abandoned_commands().empty()) {
      drain("a queued command failed");
    }
    return !thread()->is_stalled() && has_spare_core_;
  }
  return has_spare_core_;
}

Command& Queue::prepare() {
  if (const Ticket ticket = next_ticket(); ticket > room_through_) {
    wait_for(ticket - std::min(ticket, LaunchThread::kCapacity), "the queue is full");
    room_through_ = thread()->issued() + LaunchThread::kCapacity;
  }
  Command& command = thread()->next();
  command.kernel = nullptr;
  command.call = nullptr;
  command.lane = &Lane::current(device);
  // Autograd's threads work for whichever thread started the pass.
  command.thread = torch::autograd::get_current_graph_task_id() < 0 ? this_thread() : nullptr;
  command.is_error_seen = false;
  command.origin = process.profiling ? current_origin() : Origin{};
  command.pointers.clear();
  command.arguments.clear();
  return command;
}

void Queue::publish() {
  thread()->publish();
  ++counters.queued;
}

void Queue::publish_and_wait() {
  thread()->publish();
  TORCH_INTERNAL_ASSERT(thread()->wait_for(thread()->last_ticket()));
  note_wait("a call's sizes are new");
}

bool Queue::try_to_wait_for(Ticket ticket, const char* reason) {
  if (!has_issued(ticket) && !in_forked_child()) {
    thread()->wait_for(ticket);
    note_wait(reason);
  }
  return has_issued(ticket);
}

// Usually the command ran out of memory, and the program may have freed some since. If it has instead given
// up the results, as a loop that retries with a smaller batch does, their commands are dropped: in eager, the
// error would have kept them from running.
void Queue::retry_until(Ticket ticket) {
  TORCH_CHECK(!in_forked_child(), "eagerlayout: the parent process could not compute this tensor");
  const Lock lock;
  LaunchThread& stalled = *thread();
  Ticket retried = 0;
  while (!stalled.wait_for(ticket)) {
    free_spare_buffers();
    if (std::exchange(retried, stalled.issued() + 1) == stalled.issued() + 1) {
      const std::vector<Command*> abandoned = stalled.abandoned_commands();
      if (abandoned.empty()) {
        for (Command* command : stalled.backlog()) {
          command->is_error_seen |= is_this_threads(command) && !thread_state.ignores_errors;
        }
        std::rethrow_exception(stalled.error());
      }
      for (Command* command : abandoned) {
        command->kernel = nullptr;
        command->call = nullptr;
      }
    }
    stalled.resume();
  }
}

void Queue::wait_for_all(const char* reason) {
  wait_for(thread() ? thread()->last_ticket() : 0, reason);
}

void Queue::drain(const char* reason) {
  if (!thread() || in_forked_child()) {
    return;
  }
  const Lock lock;
  drained_through_ = thread()->last_ticket();
  if (try_to_wait_for(drained_through_, reason)) {
    return;
  }
  if (owes_error()) {
    return retry_until(drained_through_);
  }
  try {
    const ErrorsIgnored ignored;
    retry_until(drained_through_);
  } catch (const std::exception&) {
    // This thread has had the error, or it is another thread's.
  }
}

bool Queue::owes_error() const {
  return std::ranges::any_of(thread()->backlog(), [](const Command* command) {
    return is_this_threads(command) && !command->is_error_seen;
  });
}

c10::Storage Queue::allocate(int64_t bytes) {
  // A size beyond any before is the likeliest not to fit, so it is allocated at the call.
  const bool is_late = is_queueing_ && bytes <= largest_allocation_;
  if (is_queueing_ && !is_late) {
    drain("the largest buffer so far was allocated");
  }
  c10::Storage storage = Lane::current(device).buffers.allocate(bytes, is_late);
  largest_allocation_ = std::max(largest_allocation_, bytes);
  return storage;
}

// While the launch thread is busy, torch's allocator is locked by it or in its cache, so it does the freeing.
void Queue::retire(c10::Storage storage, Lane& lane) {
  BufferCache::Dropped dropped;
  // A graph must use no memory but its pool's.
  if (lane.capture) {
    dropped.push_back(std::move(storage));
  } else {
    dropped = lane.buffers.keep(std::move(storage));
  }
  if (dropped.empty() || !thread() || thread()->last_ticket() == drained_through_ || in_forked_child()) {
    return;
  }
  c10::SmallVector<Command::Pointer, 1> blocks;
  for (const c10::Storage& dead : dropped) {
    c10::StorageImpl& impl = *dead.unsafeGetStorageImpl();
    const Block* block = dead.use_count() == 1 ? block_of(impl) : nullptr;
    if (block && dead.nbytes() < kPromptlyFreedBytes) {
      blocks.push_back({share_memory(impl), 0, false});
    } else if (block && !has_issued(block->last_use)) {
      thread()->wait_for(block->last_use);
    }
  }
  dropped.clear();
  if (!blocks.empty() && next_ticket() <= room_through_ && thread()->is_awake()) {
    std::ranges::move(blocks, std::back_inserter(prepare().pointers));
    thread()->publish();
  }
}

void Queue::resolve(c10::StorageImpl& storage) {
  if (const Block* block = block_of(storage)) {
    wait_for(block->last_use, "the program's thread needed a result");
    show_address(storage);
  }
}

} // namespace eagerlayout
