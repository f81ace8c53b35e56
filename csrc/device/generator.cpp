#include "device/generator.h"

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

} // namespace eagerlayout
