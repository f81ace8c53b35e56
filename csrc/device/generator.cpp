#include "device/generator.h"

#include <ATen/cuda/PhiloxCudaState.h>

namespace eagerlayout {

const at::Generator& private_generator(c10::Device device) {
  at::Generator& generator = immortal<std::unordered_map<c10::Device, at::Generator>>()[device];
  if (!generator.defined()) {
    generator = at::detail::getCUDAHooks().getNewGenerator(device.index());
  }
  return generator;
}

std::array<int64_t, 2> reserve_draws(c10::Device device, uint64_t length) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + length);
  return {static_cast<int64_t>(generator.current_seed()), static_cast<int64_t>(offset)};
}

GraphDraws reserve_draws_in_graph(c10::Device device, uint64_t length) {
  // CUDAGeneratorImpl::philox_cuda_state(), which the extension cannot link, since it also serves builds of
  // torch without CUDA.
  static const auto next_state =
      reinterpret_cast<at::PhiloxCudaState (*)(c10::GeneratorImpl*, uint64_t)>(dlsym(
          dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD),
          "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"));
  TORCH_INTERNAL_ASSERT(next_state);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  const at::PhiloxCudaState state = next_state(generator.unsafeGetGeneratorImpl(), length);
  TORCH_INTERNAL_ASSERT(state.captured_);
  return {
      reinterpret_cast<int64_t>(state.seed_.ptr),
      reinterpret_cast<int64_t>(state.offset_.ptr),
      static_cast<int64_t>(state.offset_intragraph_)};
}

} // namespace eagerlayout
