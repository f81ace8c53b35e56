#include "base/parallel.h"

#include <torch/csrc/stable/c/shim.h>

namespace eagerlayout {

// at::parallel_for is a template that needs OpenMP's compiler flags, whereas this loop is inside libtorch.
void run_tasks(int64_t count, c10::function_ref<void(int64_t)> task) {
  const auto run_range = [](int64_t begin, int64_t end, void* context) {
    for (int64_t number = begin; number < end; ++number) {
      (*static_cast<decltype(task)*>(context))(number);
    }
  };
  TORCH_INTERNAL_ASSERT(torch_parallel_for(0, count, /*grain_size=*/1, run_range, &task) == 0);
}

} // namespace eagerlayout
