// Lets torch.profiler watch the program as it really runs: with lazy tensors, and with the launch thread.
#pragma once

#include <ATen/record_function.h>

#include "base/state.h"

namespace eagerlayout {

// CUPTI keeps stacks of ids for each thread, and marks each kernel with the top ones of the thread that
// launches it. The profiler pushes an id for each op and, on a second stack, for each `record_function`.
using PushId = int (*)(int stack, uint64_t id);
using PopId = int (*)(int stack, uint64_t* id);

// The top ids of the thread that queued a command. Zero stands for none.
using Origin = std::array<uint64_t, 2>;

// Called by eagerlayout/runtime/hooks/profiler.py. The functions are null unless the GPU is traced. Both
// need the Lock.
void begin_profile(PushId push, PopId pop);
void end_profile();

// False if something observes this thread's ops that would lose track of work on the launch thread.
bool observers_allow_queueing();

// Needs the Lock.
Origin current_origin();

// The profiler attributes the kernels that are launched in this scope to `origin`.
class AttributedTo {
 public:
  explicit AttributedTo(const Origin& origin);
  ~AttributedTo();

 private:
  Origin pushed_ = {};
  PopId pop_ = nullptr;
};

// A row in the profile for deferred work, which would otherwise count as the op that needs its result.
class ProfiledRange {
 public:
  explicit ProfiledRange(std::string_view name) {
    if (C10_UNLIKELY(process.profiling.load(std::memory_order_relaxed))) {
      range_ = std::make_unique<at::RecordFunction>();
      range_->before(name, c10::ArrayRef<const c10::IValue>());
    }
  }

 private:
  std::unique_ptr<at::RecordFunction> range_;
};

// One row, "eagerlayout::<name>", in place of the ATen calls in this scope. It is for calls that do the work
// of an op that the profile has counted already.
class ProfiledAs {
 public:
  explicit ProfiledAs(std::string_view name) {
    if (C10_UNLIKELY(process.profiling.load(std::memory_order_relaxed))) {
      begin(name);
    }
  }

 private:
  void begin(std::string_view name);

  std::optional<ProfiledRange> range_;
  std::optional<at::DisableRecordFunctionGuard> hides_calls_;
};

} // namespace eagerlayout
