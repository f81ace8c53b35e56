// Ops that the program asked to leave alone. They are caught at the top of the dispatcher, before a composite
// op is taken apart, and the autograd nodes that they make are marked.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Whether our mode is alone on the stack, and skips the op.
bool is_skipped(const c10::OperatorHandle& op);

// Runs the op, and all that it calls, as stock eager. `keys` are those below the dispatcher's entry.
void run_skipped(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// Whether this thread is computing a skipped op's gradients.
bool in_skipped_backward();

// Makes `mode` skip an op, which need not be defined yet.
void skip_op(py::handle mode, const std::string& name, const std::string& overload);

} // namespace eagerlayout
