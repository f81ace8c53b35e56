// A unit of device work that the launch thread can issue: a launch of one of our kernels, or a prepared
// library call. It holds blocks and numbers, and never a node or one of the program's tensors.
#pragma once

#include "device/block.h"
#include "device/kernel.h"
#include "device/lane.h"
#include "device/prepared_call.h"
#include "device/profiler.h"

namespace eagerlayout {

// Launches a kernel on `stream`, from the calling thread. `function` is its handle on that GPU.
void launch_kernel(const Kernel& kernel, void* function, Grid grid, Arguments& arguments, c10::Stream stream);

struct Command {
  struct Pointer {
    BlockPtr block;
    // The argument to which the block's address is added, or kResult if a library call's result fills it.
    int position;
    bool is_written;
  };
  static constexpr int kResult = -1;

  // Does the work, and then lets go of the blocks. If it throws, it has had no effect and can be repeated.
  void issue();

  // At most one of the two is set. With neither, the command only lets go of its blocks.
  const Kernel* kernel = nullptr;
  PreparedCall* call = nullptr;
  const Lane* lane = nullptr;
  void* function = nullptr;
  Grid grid = {};
  // The thread that must see the error if the command cannot be issued, or null if any may.
  const void* thread = nullptr;
  bool is_error_seen = false;
  Origin origin = {};
  c10::SmallVector<Pointer, 8> pointers;
  // The kernel's arguments, or those of PreparedCall::run().
  c10::SmallVector<int64_t, 32> arguments;
};

} // namespace eagerlayout
