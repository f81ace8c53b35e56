#include "device/launch.h"

#include "device/queue.h"

namespace eagerlayout {
namespace {

constexpr int64_t kMaxChunks = 65535;

// GROUP_SIZE in eagerlayout/kernels/row_sums.py.
constexpr int64_t kGroupSize = 16;

constexpr int kInterpretedMultiprocessors = 2;

// Programs that share a reduction do equal work, so any that had to wait for room would double its time.
int64_t programs_wanted(const Kernel& kernel, c10::Device device) {
  int64_t each = kernel.programs_per_multiprocessor;
  if (!device.is_cuda()) {
    return each * kInterpretedMultiprocessors;
  }
  if (kernel.partials > 0) {
    each = std::min<int64_t>(each, kernel.functions[device.index()].occupancy);
  }
  return each * Gpu::get(device.index()).multiprocessors;
}

// The programs' totals, and those of their groups, must fit the workspace.
int64_t programs_for_rows(const Kernel& kernel, Extents extents, c10::Device device) {
  const int64_t room = Workspace::kPartialBytes / (kernel.partials * extents.r * sizeof(float));
  const int64_t most = std::min(programs_wanted(kernel, device), (room - 1) * kGroupSize / (kGroupSize + 1));
  const int64_t blocks = divide_up(extents.x, kernel.x_block);
  return divide_up(blocks, divide_up(blocks, std::max<int64_t>(most, 1)));
}

} // namespace

Grid choose_grid(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device) {
  Grid grid{divide_up(extents.x, kernel.x_block), 1};
  if (kernel.sums_rows) {
    grid[0] = programs_for_rows(kernel, extents, device);
  } else if (kernel.programs_per_multiprocessor > 0) {
    int64_t chunks = programs_wanted(kernel, device) / grid[0];
    if (kernel.partials > 0) {
      const int64_t bytes_per_chunk = kernel.partials * extents.x * sizeof(double);
      TORCH_INTERNAL_ASSERT(grid[0] <= Workspace::kCounters && bytes_per_chunk <= Workspace::kPartialBytes);
      chunks = std::min(chunks, Workspace::kPartialBytes / bytes_per_chunk);
    }
    const int64_t blocks = divide_up(extents.r, kernel.r_block);
    const int64_t blocks_per_chunk = divide_up(blocks, std::clamp<int64_t>(chunks, 1, kMaxChunks));
    grid[1] = divide_up(blocks, blocks_per_chunk);
    arguments.push_back(blocks_per_chunk * kernel.r_block);
  }
  if (kernel.partials > 0) {
    const Workspace workspace = Queue::of(device).workspace();
    arguments.append({workspace.counters, workspace.partials});
  }
  return grid;
}

void launch(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device) {
  Queue::of(device).submit(KernelLaunch{kernel, choose_grid(kernel, extents, arguments, device), arguments});
}

} // namespace eagerlayout
