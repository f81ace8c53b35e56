// Chooses the grid of a launch. Needs the Lock.
#pragma once

#include "device/kernel.h"

namespace eagerlayout {

// Returns the grid for one launch, and appends the arguments that go with it: the chunk length and the
// workspace's addresses, if the kernel takes them. Needs the Lock.
// `share` is how much of the GPU the launch should fill.
Grid choose_grid(
    const Kernel& kernel,
    Extents extents,
    Arguments& arguments,
    c10::Device device,
    double share = 1);

} // namespace eagerlayout
