// Activation checkpointing. A checkpointed function must compute the same bits twice, or a mixture-of-experts
// router inside it sends its tokens elsewhere the second time. Between the runs, a kernel may finish
// compiling, an input may change its layout, and the program may leave the block. Only results that are
// bit-identical to eager's survive all three, so both runs use the `exact=True` policy. The ops that compute
// the function's gradients run once, and are optimised as usual.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Whether the op that this thread is calling may be in either run of a checkpointed function.
bool may_be_recomputed();

// `inference_mode` overwrites the flags by which a custom function's `forward` is known, and so "masks" it.
// The dict's values identify the threads on which that is so now (runtime/hooks/inference_mode.py).
void set_masked_forwards(const py::dict& threads);

// Computes the arguments that another policy left pending, so that both runs read one result.
void evaluate_pending_arguments(const Call& call, const Rule& rule);

} // namespace eagerlayout
