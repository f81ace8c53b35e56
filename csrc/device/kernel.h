// A compiled kernel, and the form of its arguments.
#pragma once

#include "base/number.h"
#include "device/cuda_driver.h"

namespace eagerlayout {

// The first word of a kernel's key, which selects its code generator.
enum class KernelKind { Flat, Tiled, Rows, Columns, Convolution, Batch };

// Addresses that are multiples of this allow the widest loads.
constexpr int64_t kVectorBytes = 16;

// A kernel's parameters, eight bytes each.
using Arguments = c10::SmallVector<int64_t, 96>;

struct Extents {
  int64_t x = 1, r = 1;
};

using Grid = std::array<int64_t, 2>;

// Made by eagerlayout/kernels/service.py. Immortal, and shared by the plans whose source is the same.
struct Kernel {
  std::string name;
  // Empty if the kernel is interpreted, by `interpreter(grid, arguments)`.
  std::string cubin;
  py::object interpreter;
  int warps, shared_bytes, extra_pointers;
  int64_t x_block, r_block;
  // How many programs to aim for on each multiprocessor; 0 for one program for each block of x. They cut r
  // into chunks, or, if the kernel `sums_rows`, share out the blocks of x.
  int64_t programs_per_multiprocessor;
  bool sums_rows;
  // How many partial results each program leaves: for each x, or, if it `sums_rows`, for each r.
  int64_t partials;
  int64_t ops;
  // How many parameters the generated source declares. Each launch must pass as many arguments.
  int64_t parameters;
  // The loaded function, by device.
  mutable c10::SmallVector<Function, 8> functions = {};
  // How often loading it has failed, and how many more launches ATen takes before the next try.
  mutable int failures = 0;
  mutable int64_t launches_until_retry = 0;
};

// A scalar as a kernel's parameter of `type`.
inline int64_t scalar_argument(const Number& number, ScalarType type) {
  if (type == at::kFloat) {
    const float value = number.type == Number::Type::Float ? static_cast<float>(number.real)
                                                           : static_cast<float>(number.integer);
    return std::bit_cast<uint32_t>(value);
  }
  return type == at::kDouble ? std::bit_cast<int64_t>(number.real) : number.integer;
}

} // namespace eagerlayout
