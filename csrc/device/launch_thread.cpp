#include "device/launch_thread.h"

#include <ATen/Parallel.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "base/calls.h"
#include "base/lock.h"
#include "base/state.h"

namespace eagerlayout {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Waking a thread costs the waker a system call and the command some 50 microseconds, so both sides poll for
// longer than the gaps within a step.
constexpr auto kPollingTime = 500us;

// poll() yields between rounds. If the core has other work, such as a data loader's, a yield loses a whole
// time slice, whereas a thread that wakes from sleep usually runs at once. So after a yield that outlasts
// kPollingTime, that thread's poll() gives up after one round until `backoff_end`, which is kBackoffFactor
// times as far off as the time lost. `bench.paired --busy N` runs under such a load.
constexpr int kBackoffFactor = 50;
constexpr Clock::duration kLongestBackoff = 1s;
constinit thread_local Clock::time_point backoff_end;

// Polls until `is_done`, and returns false if the caller should sleep instead. It yields, in case the other
// side needs this core.
template <class Condition>
bool poll(Condition is_done) {
  constexpr int kPollsPerYield = 512;
  std::optional<Clock::time_point> deadline;
  while (true) {
    for (int polls = 0; polls < kPollsPerYield; ++polls) {
      if (is_done()) {
        return true;
      }
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    const auto now = Clock::now();
    deadline = deadline.value_or(now + kPollingTime);
    if (now > *deadline || now < backoff_end) {
      return false;
    }
    std::this_thread::yield();
    if (const auto lost = Clock::now() - now; lost > kPollingTime) {
      backoff_end = now + std::min(kBackoffFactor * lost, kLongestBackoff);
    }
  }
}

} // namespace

LaunchThread::LaunchThread(c10::Device device) : device_(device) {
  const Gpu* gpu = device.is_cuda() ? &Gpu::get(device.index()) : nullptr;
  // The thread inherits the mask, and so leaves every signal to the program's threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const auto unblock = c10::make_scope_exit([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  std::thread thread(&LaunchThread::serve, this, gpu);
  handle_ = thread.native_handle();
  pthread_setname_np(handle_, "eagerlayout");
  thread.detach();
}

void LaunchThread::publish() {
  published_.store(++last_ticket_, std::memory_order_release);
  // The processor may delay the store briefly: see await_commands(). The compiler must not move it at all.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (is_asleep_.load(std::memory_order_relaxed)) {
    wake();
  }
  // The launch thread had these cache lines last.
  for (size_t offset = 0; offset < sizeof(Command); offset += Arena::kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(&next()) + offset, 1);
  }
}

void LaunchThread::wake() {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    is_asleep_ = false;
  }
  woken_.notify_one();
}

bool LaunchThread::wait_for(Ticket ticket) const {
  const auto is_over = [&] { return issued() >= ticket || is_stalled(); };
  wait_without_gil([&] {
    if (!poll(is_over)) {
      while (!is_over()) {
        std::this_thread::sleep_for(20us);
      }
    }
  });
  return issued() >= ticket;
}

bool LaunchThread::has_own_core() const {
  cpu_set_t mine, its;
  if (sched_getaffinity(0, sizeof(mine), &mine) != 0 ||
      pthread_getaffinity_np(handle_, sizeof(its), &its) != 0) {
    // There are more cores than a cpu_set_t holds.
    return true;
  }
  CPU_OR(&mine, &mine, &its);
  return CPU_COUNT(&mine) > 1;
}

std::vector<Command*> LaunchThread::backlog() {
  std::vector<Command*> commands;
  for (Ticket ticket = issued() + 1; ticket <= last_ticket_; ++ticket) {
    if (Command& command = at(ticket); command.kernel || command.call) {
      commands.push_back(&command);
    }
  }
  return commands;
}

std::vector<Command*> LaunchThread::abandoned_commands() {
  std::vector<Command*> commands;
  ska::flat_hash_set<const Block*> unwritten;
  const auto is_unwritten = [&](const Command::Pointer& pointer) {
    return unwritten.count(pointer.block.get()) > 0;
  };
  for (Command* command : backlog()) {
    if (commands.empty() || std::ranges::any_of(command->pointers, is_unwritten)) {
      if (!command->is_error_seen) {
        return {};
      }
      commands.push_back(command);
      for (const Command::Pointer& pointer : command->pointers) {
        if (pointer.is_written && pointer.block->has_storage()) {
          return {};
        }
        if (pointer.is_written) {
          unwritten.insert(pointer.block.get());
        }
      }
    }
  }
  return commands;
}

void LaunchThread::resume() {
  error_ = nullptr;
  is_stalled_ = false;
  wake();
}

void LaunchThread::serve(const Gpu* gpu) {
  thread_state.is_launch_thread = true;
  native_id_ = syscall(SYS_gettid);
  std::optional<Gpu::Current> context;
  std::optional<RelaxedCapture> relaxed;
  const c10::AutoGradMode without_grad(false);
  const CleanDispatch dispatch;
  for (Ticket issued = 0, published = 0;;) {
    if (issued == published) {
      published = await_commands(issued);
    }
    if (const int64_t delay = launch_delay_microseconds.load(std::memory_order_relaxed)) {
      std::this_thread::sleep_for(std::chrono::microseconds(delay));
    }
    try {
      if (gpu && !context) {
        context.emplace(*gpu);
        relaxed.emplace();
        c10::impl::getDeviceGuardImpl(c10::kCUDA)->setDevice(device_);
      }
      {
        const AttributedTo origin(at(issued + 1).origin);
        at(issued + 1).issue();
      }
      issued_.store(++issued, std::memory_order_release);
      continue;
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    stall();
  }
}

Ticket LaunchThread::await_commands(Ticket issued) {
  const auto has_work = [&] { return published_.load(std::memory_order_acquire) > issued; };
  while (!poll(has_work)) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto is_woken = [&] { return !is_asleep_ || has_work(); };
    is_asleep_ = true;
    // publish() saves itself a fence, so each side can miss the other's store at first. The timeout has this
    // thread look once more.
    if (!woken_.wait_for(lock, 1ms, is_woken)) {
      woken_.wait(lock, is_woken);
    }
    is_asleep_ = false;
  }
  return published_.load(std::memory_order_acquire);
}

void LaunchThread::stall() {
  std::unique_lock<std::mutex> lock(mutex_);
  is_stalled_ = true;
  woken_.wait(lock, [&] { return !is_stalled_; });
}

} // namespace eagerlayout
