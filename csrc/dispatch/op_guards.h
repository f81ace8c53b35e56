// Kernels that trip the barriers, inside a block or not, for ops that would trip them too late or never.
#pragma once

namespace eagerlayout {

// The GPU kernels of the `_foreach_*` ops and fused optimizers write through pointers that they take as
// constant, which trips nothing, and `resize_` may take the tripwire off. NCCL's collectives order their
// stream after the current one before they ask for any pointer.
void register_op_guards();

} // namespace eagerlayout
