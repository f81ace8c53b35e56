// The plan cache: from a schedule's key to a compiled kernel, and launching it.
#pragma once

#include "driver.h"
#include "schedule.h"

namespace eagerlayout {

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
  // The loaded function, by device.
  mutable c10::SmallVector<Function, 8> functions;
  // How often loading it has failed, and how many more launches ATen takes before the next try.
  mutable int failures = 0;
  mutable int64_t launches_until_retry = 0;
};

struct Plan {
  std::vector<int64_t> key;
  c10::Device device;
  // Null while compiling, and for good if that failed.
  std::atomic<const Kernel*> kernel = nullptr;
  std::atomic<bool> settled = false;
};

constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// A new plan is queued for compilation. Needs the Lock.
std::shared_ptr<Plan> find_plan(IntArrayRef key, c10::Device device, const Policy& policy);

// The plan's kernel, ready to launch, or null if ATen must stand in. Needs the Lock.
const Kernel* kernel_of(const std::shared_ptr<Plan>& plan, const Policy& policy);

inline int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<int64_t>(tensor.const_data_ptr());
}

// A scalar as a kernel's parameter of `type`.
int64_t scalar_argument(const Number& number, ScalarType type);

// The grid for one launch. Appends the arguments that go with it. Needs the Lock.
std::array<int64_t, 2>
choose_grid(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device);

// These need the Lock and OnDefaultStream.
void launch_grid(const Kernel& kernel, std::array<int64_t, 2> grid, Arguments& arguments, c10::Device device);
void launch(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device);

// For the compiling thread, without the GIL: waits a while for plans to be queued.
void wait_for_queued_plans(std::chrono::milliseconds timeout);
std::vector<std::shared_ptr<Plan>> take_queued_plans();

} // namespace eagerlayout
