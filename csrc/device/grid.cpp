#include "device/grid.h"

#include "device/lane.h"

namespace eagerlayout {
namespace {

// CUDA's limit on a grid's second dimension.
constexpr int64_t kMaxChunks = 65535;

// Must equal GROUP_SIZE in eagerlayout/codegen/triton/row_sums.py.
constexpr int64_t kGroupSize = 16;

constexpr int kInterpretedMultiprocessors = 2;

// The thread blocks of a split reduction do equal work, so a second wave would double the kernel's time.
// Their number is therefore capped by the occupancy.
int64_t thread_blocks_wanted(const Kernel& kernel, c10::Device device) {
  int64_t each = kernel.programs_per_multiprocessor;
  if (!device.is_cuda()) {
    return each * kInterpretedMultiprocessors;
  }
  if (kernel.partials > 0) {
    each = std::min<int64_t>(each, kernel.functions[device.index()].occupancy);
  }
  return each * Gpu::get(device.index()).multiprocessors;
}

// The number of thread blocks for a kernel that `sums_rows`. The partial sums of each thread block, and of
// each group of kGroupSize thread blocks, must fit the workspace.
int64_t thread_blocks_for_rows(const Kernel& kernel, Extents extents, c10::Device device) {
  const int64_t room = Workspace::kPartialBytes / (kernel.partials * extents.r * sizeof(float));
  const int64_t most =
      std::min(thread_blocks_wanted(kernel, device), (room - 1) * kGroupSize / (kGroupSize + 1));
  const int64_t tiles = divide_up(extents.x, kernel.x_block);
  return divide_up(tiles, divide_up(tiles, std::max<int64_t>(most, 1)));
}

} // namespace

Grid choose_grid(
    const Kernel& kernel,
    Extents extents,
    Arguments& arguments,
    c10::Device device,
    double share) {
  Grid grid{divide_up(extents.x, kernel.x_block), 1};
  if (kernel.sums_rows) {
    grid[0] = thread_blocks_for_rows(kernel, extents, device);
  } else if (kernel.programs_per_multiprocessor > 0) {
    int64_t chunks = std::llround(share * thread_blocks_wanted(kernel, device)) / grid[0];
    if (kernel.partials > 0) {
      const int64_t bytes_per_chunk = kernel.partials * extents.x * sizeof(double);
      TORCH_INTERNAL_ASSERT(grid[0] <= Workspace::kCounters && bytes_per_chunk <= Workspace::kPartialBytes);
      chunks = std::min(chunks, Workspace::kPartialBytes / bytes_per_chunk);
    }
    const int64_t tiles = divide_up(extents.r, kernel.r_block);
    const int64_t tiles_per_chunk = divide_up(tiles, std::clamp<int64_t>(chunks, 1, kMaxChunks));
    grid[1] = divide_up(tiles, tiles_per_chunk);
    arguments.push_back(tiles_per_chunk * kernel.r_block);
  }
  if (kernel.partials > 0) {
    const Workspace workspace = Lane::current(device).workspace();
    arguments.append({workspace.counters, workspace.partials});
  }
  return grid;
}

} // namespace eagerlayout
