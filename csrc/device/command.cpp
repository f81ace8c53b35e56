#include "device/command.h"

#include "base/calls.h"
#include "base/state.h"
#include "device/cpu_kernel.h"

namespace eagerlayout {

void launch_kernel(
    const Kernel& kernel,
    void* function,
    Grid grid,
    Arguments& arguments,
    c10::Stream stream) {
  if (kernel.cpu_function) {
    return run_cpu_kernel(kernel, arguments);
  }
  if (kernel.reads_table) {
    const IntArrayRef table = IntArrayRef(arguments).slice(kernel.parameters);
    if (stream.device().is_cuda()) {
      Gpu::get(stream.device_index()).upload(stream.native_handle(), arguments[0], table);
    } else {
      std::ranges::copy(table, reinterpret_cast<int64_t*>(arguments[0]));
    }
    arguments.resize(kernel.parameters);
  }
  if (kernel.cubin.empty()) {
    PythonCall python;
    kernel.interpreter(py::make_tuple(grid[0], grid[1]), IntArrayRef(arguments).vec());
    return;
  }
  arguments.append(kernel.extra_pointers, 0);
  // A 32-bit parameter reads the low half of its 64-bit argument.
  static_assert(std::endian::native == std::endian::little);
  c10::SmallVector<void*, 96> parameters;
  for (int64_t& argument : arguments) {
    parameters.push_back(&argument);
  }
  Gpu::get(stream.device_index())
      .launch(stream.native_handle(), function, grid, kernel.warps, kernel.shared_bytes, parameters.data());
}

void Command::issue() {
  if ((kernel || call) && !lane->drops_commands) {
    const c10::Stream stream = lane->stream;
    if (stream.device().is_cuda() && process.uses_side_streams.load(std::memory_order_relaxed)) {
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->exchangeStream(stream);
    }
    Arguments bound(arguments.begin(), arguments.end());
    c10::SmallVector<Block*, 8> results;
    for (const Pointer& pointer : pointers) {
      if (pointer.position == kResult) {
        results.push_back(pointer.block.get());
      } else {
        bound[pointer.position] += pointer.block->address(stream.device());
      }
    }
    kernel ? launch_kernel(*kernel, function, grid, bound, stream) : call->run(bound, results);
  }
  pointers.clear();
}

} // namespace eagerlayout
