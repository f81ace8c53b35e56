// A compiled kernel, and the form of its arguments.
#pragma once

#include "base/number.h"
#include "device/cuda_driver.h"

namespace eagerlayout {

// The first word of a kernel's key, which selects its code generator. Flat and Tiled are pointwise; Tiled is
// for operands in different layouts. Rows reduces along the innermost axis in memory, and Columns along outer
// axes. Batch is a multi-tensor kernel, which does the work of many launches of another.
enum class KernelKind { Flat, Tiled, Rows, Columns, Convolution, Batch };

// Addresses that are multiples of this allow the widest loads.
constexpr int64_t kVectorBytes = 16;

// A kernel's parameters, eight bytes each.
using Arguments = c10::SmallVector<int64_t, 96>;

// The sizes of a kernel's two flat loops. A reduction runs over r: see fusion/loop_nest.h.
struct Extents {
  int64_t x = 1, r = 1;
};

using Grid = std::array<int64_t, 2>;

// Made by eagerlayout/compile/service.py. Never destroyed, and shared by the kernel slots whose generated
// source is the same.
struct Kernel {
  // Null on the CPU. Needs the Lock.
  void* handle_on(c10::Device device) const {
    return device.is_cuda() ? functions[device.index()].handle : nullptr;
  }

  std::string name;
  // One of these three is set: code for a GPU, code for the CPU (see cpu_kernel.h), or a function that
  // interprets Triton as `interpreter(grid, arguments)`. The CPU's code divides its work by itself.
  std::string cubin = {};
  void* cpu_function = nullptr;
  py::object interpreter = {};
  // `extra_pointers` is how many null pointers Triton expects after the kernel's own parameters.
  int warps = 0, shared_bytes = 0, extra_pointers = 0;
  // The tile size along x and along r.
  int64_t x_block = 1, r_block = 1;
  // How many thread blocks to aim for on each multiprocessor, or 0 for one thread block for each tile of x.
  // The thread blocks split r into chunks or, if the kernel `sums_rows`, divide the tiles of x among
  // themselves.
  int64_t programs_per_multiprocessor = 0;
  // Whether the kernel also sums over x, with a SumOfRows instruction.
  bool sums_rows = false;
  // How many partial results each thread block writes to the workspace: for each x or, if the kernel
  // `sums_rows`, for each r.
  int64_t partials = 0;
  // Whether it is a multi-tensor kernel. Its arguments are then followed by a table, which each launch copies
  // to the address in the first of them.
  bool reads_table = false;
  // What each launch adds to the `fused_ops` counter.
  int64_t ops;
  // How many parameters the generated source declares. Each launch must pass as many arguments.
  int64_t parameters;
  // The loaded function, by device.
  mutable c10::SmallVector<Function, 8> functions = {};
  // How often loading has failed, and how many launches take the ATen fallback before the next try.
  mutable int failures = 0;
  mutable int64_t launches_until_retry = 0;
};

// The bits of a scalar, as a kernel argument of `type`.
inline int64_t scalar_argument(const Number& number, ScalarType type) {
  if (type == at::kFloat) {
    const float value = number.type == Number::Type::Float ? static_cast<float>(number.real)
                                                           : static_cast<float>(number.integer);
    return std::bit_cast<uint32_t>(value);
  }
  return type == at::kDouble ? std::bit_cast<int64_t>(number.real) : number.integer;
}

} // namespace eagerlayout
