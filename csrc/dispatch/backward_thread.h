// Which thread runs a backward pass. Autograd hands a GPU's nodes to a thread of its own, in which a step's
// records are all cache misses. The calling thread issues a training step a tenth sooner, so it takes the
// passes in which none of the program's code runs that could tell.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "base/common.h"

namespace eagerlayout {

// Whether it is one of torch's own derivatives, rather than a custom function's.
bool is_built_in(const torch::autograd::Node& node);

// Says that the autograd nodes which this thread has made so far may have saved a subclass, or saved a tensor
// through hooks. A node does not show that, so only those made in the front's sight count as free of it.
void distrust_earlier_nodes();

// Calls `engine`, which is torch.autograd._engine_run_backward.
py::object run_backward(const py::function& engine, const py::args& arguments, const py::kwargs& keywords);

} // namespace eagerlayout
