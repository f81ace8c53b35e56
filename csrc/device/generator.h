// Random numbers for queued commands. The program may read or set its generator at any time, as a checkpoint
// does. So a command reserves its part of the random stream when it is queued, and the launch thread draws
// that part from a generator of its own. For GPUs only, whose generators are a seed and an offset.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// The launch thread's generator. Needs the Lock.
const at::Generator& private_generator(c10::Device device);

// Moves the device's default generator on by `length`. Returns its seed, and its offset before that.
std::array<int64_t, 2> reserve_draws(c10::Device device, uint64_t length);

// The same inside a capture, where each replay sets a seed and a first offset in the GPU's memory. Returns
// their addresses, and what to add to that offset.
struct GraphDraws {
  int64_t seed_address, offset_address, offset;
};
GraphDraws reserve_draws_in_graph(c10::Device device, uint64_t length);

} // namespace eagerlayout
