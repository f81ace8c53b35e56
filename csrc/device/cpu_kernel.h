// Loads and runs the kernels that eagerlayout/codegen/cpp/ writes.
#pragma once

#include "device/kernel.h"

namespace eagerlayout {

// The library stays loaded for good. The dynamic linker knows it by its path, which must therefore be new.
const Kernel* load_cpu_kernel(const std::string& library, std::string name, int64_t ops, int64_t parameters);

// Needs no Lock. If it throws, for want of scratch memory, it has written nothing.
void run_cpu_kernel(const Kernel& kernel, const Arguments& arguments);

} // namespace eagerlayout
