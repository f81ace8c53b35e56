// Chooses the grid of a launch. Needs the Lock.
#pragma once

#include "device/kernel.h"

namespace eagerlayout {

// The grid for one launch. Appends the arguments that go with it. Needs the Lock.
Grid choose_grid(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device);

// Submits `kernel` to the device's queue with that grid. Needs a QueueScope.
void launch(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device);

} // namespace eagerlayout
