// Launches one of our kernels: through the launch thread if its operands can be protected until then, and
// otherwise at once. Needs the Lock and a QueueScope.
#pragma once

#include "base/policy.h"
#include "ir/kernel_arguments.h"

namespace eagerlayout {

void launch(
    const Kernel& kernel,
    Extents extents,
    KernelArguments& arguments,
    c10::Device device,
    const Policy& policy);

// The same on a grid that has been chosen already.
void launch(
    const Kernel& kernel,
    Extents extents,
    Grid grid,
    KernelArguments& arguments,
    c10::Device device,
    const Policy& policy);

// Turns each pointer's word into an address, once the commands that a launch could overtake are issued.
void resolve_pointers(KernelArguments& arguments, c10::Device device);

} // namespace eagerlayout
