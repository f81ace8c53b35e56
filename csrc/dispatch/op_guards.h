// Dispatcher kernels that trigger the read and write barriers for ops that would trigger them too late or
// never. They apply whether or not our mode is on.
#pragma once

namespace eagerlayout {

// The GPU kernels of the `_foreach_*` ops and fused optimizers write through const pointers, which does not
// fire the write hook, and `resize_` may remove the hook. `_lazy_clone` needs the hook's place for its own.
// NCCL's collectives order their stream after the current one before they ask for any pointer.
void register_op_guards();

} // namespace eagerlayout
