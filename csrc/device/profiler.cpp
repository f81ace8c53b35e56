#include "device/profiler.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include "base/redirect.h"

namespace eagerlayout {
namespace {

// CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0 and CUSTOM1.
constexpr std::array<int, 2> kIdStacks = {3, 4};

std::atomic<PushId> push_id = nullptr;
std::atomic<PopId> pop_id = nullptr;

// Whether this thread's profiler needs nothing from the launch thread but the ids. Memory is booked to the op
// that runs on the allocating thread, and the other profilers mark or time each op on its own thread.
bool has_plain_profiler() {
  using namespace torch::profiler::impl;
  const auto* state =
      static_cast<ProfilerStateBase*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
  return process.profiling && state && state->config().state == ProfilerState::KINETO &&
      !state->config().profile_memory && state->config().experimental_config.custom_profiler_config.empty();
}

// With `record_shapes`, the profiler notes each argument's address, but never reads or writes through it. So
// the constructor that does so, RawTensorMetadataBase's, passes the read barrier. It gets a null address for
// a lazy tensor.
constexpr char kNoteTensor[] = "_ZN5torch8profiler4impl21RawTensorMetadataBaseC2ERKN2at6TensorE";
void* torchs_note_tensor = nullptr;

void note_tensor(void* metadata, const at::Tensor& tensor) {
  thread_state.only_notes_address = true;
  const auto done = c10::make_scope_exit([] { thread_state.only_notes_address = false; });
  reinterpret_cast<decltype(&note_tensor)>(torchs_note_tensor)(metadata, tensor);
}

// If this fails, the profiler materialises the tensors, as any other reader would.
[[maybe_unused]] const bool profiler_is_redirected = redirect_calls(
    dlsym(RTLD_DEFAULT, kNoteTensor),
    reinterpret_cast<void*>(&note_tensor),
    torchs_note_tensor);

} // namespace

void begin_profile(PushId push, PopId pop) {
  push_id = push;
  pop_id = pop;
  process.profiling = true;
}

void end_profile() {
  process.profiling = false;
  push_id = nullptr;
  pop_id = nullptr;
}

bool observers_allow_queueing() {
  if (C10_LIKELY(!at::hasCallbacks())) {
    return true;
  }
  // explain() has an observer too: see dispatch/uncovered.h.
  const size_t harmless = has_plain_profiler() + process.reporting;
  return harmless > 0 && at::getStepCallbacks(at::RecordScope::FUNCTION).callbacks_.size() == harmless;
}

Origin current_origin() {
  Origin origin = {};
  if (const PopId pop = pop_id.load(std::memory_order_relaxed); C10_UNLIKELY(pop)) {
    // CUPTI has no other way to read a stack.
    for (size_t i = 0; i < origin.size(); ++i) {
      if (uint64_t id = 0; pop(kIdStacks[i], &id) == 0) {
        push_id.load()(kIdStacks[i], origin[i] = id);
      }
    }
  }
  return origin;
}

AttributedTo::AttributedTo(const Origin& origin) {
  if (C10_LIKELY(origin == Origin{})) {
    return;
  }
  const PushId push = push_id;
  pop_ = pop_id;
  for (size_t i = 0; push && pop_ && i < origin.size(); ++i) {
    if (origin[i] && push(kIdStacks[i], origin[i]) == 0) {
      pushed_[i] = origin[i];
    }
  }
}

AttributedTo::~AttributedTo() {
  for (size_t i = 0; i < pushed_.size(); ++i) {
    if (pushed_[i]) {
      pop_(kIdStacks[i], &pushed_[i]);
    }
  }
}

void ProfiledAs::begin(std::string_view name) {
  // An op's name loses its namespace.
  range_.emplace(c10::str("eagerlayout::", name.substr(name.rfind(':') + 1)));
  hides_calls_.emplace();
}

} // namespace eagerlayout
