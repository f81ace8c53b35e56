#include "device/cpu_kernel.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>

#include "base/extensions.h"
#include "base/parallel.h"

namespace eagerlayout {
namespace {

// What a kernel may ask for. Mirrors `Runtime` in eagerlayout/codegen/cpp/rt/loops.h.
struct KernelRuntime {
  int64_t threads;
  void (*run_tasks)(int64_t count, void (*task)(const void* context, int64_t number), const void* context);
  void* (*allocate)(KernelRuntime& runtime, int64_t bytes);
  // The kernel does not see this.
  c10::SmallVector<c10::DataPtr, 2> scratch = {};
};

} // namespace

const Kernel* load_cpu_kernel(const std::string& library, std::string name, int64_t ops, int64_t parameters) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const function = handle ? dlsym(handle, name.c_str()) : nullptr;
  if (!function) {
    throw py::import_error(dlerror());
  }
  trust_library_of(function);
  return new Kernel{.name = std::move(name), .cpu_function = function, .ops = ops, .parameters = parameters};
}

void run_cpu_kernel(const Kernel& kernel, const Arguments& arguments) {
  KernelRuntime runtime{
      at::get_num_threads(),
      [](int64_t count, void (*task)(const void*, int64_t), const void* context) {
        run_tasks(count, [&](int64_t number) { task(context, number); });
      },
      [](KernelRuntime& self, int64_t bytes) {
        return self.scratch.emplace_back(c10::GetCPUAllocator()->allocate(bytes)).get();
      }};
  reinterpret_cast<void (*)(const int64_t*, KernelRuntime&)>(kernel.cpu_function)(arguments.data(), runtime);
}

} // namespace eagerlayout
