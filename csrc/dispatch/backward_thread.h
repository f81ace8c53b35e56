// Chooses the thread that runs a backward pass. Autograd normally hands GPU nodes to a worker thread, where
// the data that forward recorded is cold in the CPU's caches. The calling thread issues a training step about
// 10% sooner, so it runs every pass that contains no user code, which could notice the change of thread. Most
// such passes, on the CPU too, are serial: see serial_pass.h.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "base/common.h"

namespace eagerlayout {

// Whether the node is one of torch's own derivatives or ours, rather than a custom function's.
bool is_built_in(const torch::autograd::Node& node);

bool has_hooks(torch::autograd::Node& node);

// Declares that the autograd nodes which this thread has made so far may run user code, because they saved a
// subclass or saved a tensor through hooks. A node does not reveal that, so only nodes made while the
// interceptor saw neither are trusted.
void distrust_earlier_nodes();

// Calls `engine`, which is torch.autograd._engine_run_backward.
py::object run_backward(const py::function& engine, const py::args& arguments, const py::kwargs& keywords);

} // namespace eagerlayout
