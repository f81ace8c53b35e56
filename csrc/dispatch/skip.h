// The `skip` option: ops that the program asked to run as stock eager. They are caught at the top of the
// dispatcher, before a composite op is decomposed. Their autograd nodes are marked, so that their backward is
// skipped too.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Whether our mode is alone on the stack, and skips the op.
bool is_skipped(const c10::OperatorHandle& op);

// Runs the op, and all that it calls, as stock eager. `keys` are the dispatch keys below PythonTLSSnapshot.
void run_skipped(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// Whether this thread is computing a skipped op's gradients.
bool in_skipped_backward();

// Makes `mode` skip an op, which need not be defined yet.
void skip_op(py::handle mode, const std::string& name, const std::string& overload);

} // namespace eagerlayout
