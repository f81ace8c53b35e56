// A lane is the runtime's state for one stream. A value belongs to the lane on whose stream its op was
// called, and is computed there. The CPU has one lane.
//
// Invariant: a pending node and its inputs have one lane, and a private buffer is used only on that lane. A
// lazy tensor becomes plain before another stream uses it.
#pragma once

#include "device/buffer_cache.h"

namespace eagerlayout {

// Scratch memory in which the thread blocks of a split reduction combine their partial results. It also has a
// counter for each tile of the output, which every kernel leaves at zero, and room for a multi-tensor
// kernel's table. Launches on one stream do not overlap, so they can share one workspace.
struct Workspace {
  static constexpr int64_t kCounters = 1 << 15;
  static constexpr int64_t kCounterBytes = kCounters * sizeof(int32_t);
  static constexpr int64_t kPartialBytes = 8 << 20;
  static constexpr int64_t kTableBytes = 64 << 10;

  // Device addresses.
  int64_t counters = 0, partials = 0, table = 0;
};

// The driver's identity for a CUDA graph capture. Zero stands for none.
using CaptureId = uint64_t;

class Lane {
 public:
  // Lanes are never destroyed, and finding one needs no Lock. Torch has a bounded number of streams.
  static Lane& of(c10::Stream stream);
  static Lane* find(c10::Stream stream);
  static void for_each(c10::function_ref<void(Lane&)> visit);
  // The lane of the device's current stream, or the default lane if that stream has no lane.
  static Lane& current(c10::Device device);

  c10::Device device() const {
    return stream.device();
  }
  bool is_default() const {
    return stream.id() == 0;
  }

  // Allocated on first use. Needs the Lock and a QueueScope.
  Workspace workspace();
  bool has_workspace() const {
    return capture ? static_cast<bool>(graphs_workspace_) : workspace_ != 0;
  }
  // Memory must not pass between a graph and other work, so this drops the spares, and a capture's workspace.
  // All of the lane's work must have been issued. Needs the Lock.
  void set_capture(CaptureId id);

  const c10::Stream stream;
  // The capture that records the stream's work.
  std::atomic<CaptureId> capture = 0;
  // Set while the commands of a failed capture are dropped.
  std::atomic<bool> drops_commands = false;
  // Whether another library has the stream's handle, and so could begin a capture unseen.
  std::atomic<bool> is_shared = false;
  // The last of the program's threads to run an op here.
  std::atomic<const void*> thread = nullptr;
  // Counts the points at which the program waited for the stream or recorded an event on it. After such a
  // point it may touch, on any stream, whatever its earlier ops here read and wrote.
  std::atomic<int64_t> synchronisations = 0;
  // `synchronisations` as of the last such point at which the lane was not flushed.
  std::atomic<int64_t> last_unflushed = 0;

  // The rest need the Lock.
  BufferCache buffers;
  // Counts the calls to set_capture().
  int64_t generation = 0;

  // The lane's work is divided into epochs, each of which ends in an event: see streams.h.
  struct Progress {
    int64_t epoch = 1;
    // Whether the epoch has any work yet.
    bool has_work = false;
    // The events of the last few epochs, oldest first.
    std::deque<std::shared_ptr<c10::Event>> ends;
    // The last epoch that the host has waited for, and the same for each other stream.
    std::atomic<int64_t> finished = 0;
    std::unordered_map<c10::Stream, int64_t> followed_by;
  } progress;

 private:
  explicit Lane(c10::Stream stream) : stream(stream), buffers(stream.device()) {}

  Lane* next_ = nullptr;
  int64_t workspace_ = 0;
  // A graph may be replayed on any stream, so it has a workspace of its own, in its memory pool.
  c10::DataPtr graphs_workspace_;
};

// Chooses some of the lanes.
using Lanes = c10::function_ref<bool(const Lane&)>;
inline bool any_lane(const Lane&) {
  return true;
}

// A point in a lane's work.
struct Mark {
  Lane* lane = nullptr;
  int64_t epoch = 0;
};

// Marks the work that is being submitted to the lane, and so keeps its epoch from counting as empty.
inline Mark mark_work(Lane& lane) {
  lane.progress.has_work = true;
  return {&lane, lane.progress.epoch};
}

} // namespace eagerlayout
