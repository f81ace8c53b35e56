// The write barrier for ops whose writes the tripwire would miss.
#pragma once

namespace eagerlayout {

// The GPU kernels of the `_foreach_*` ops and fused optimizers write through pointers that they take as
// constant, which trips nothing. This gives each such op a kernel that releases what it writes first, inside
// a block or not. It does the same for `resize_` where that would take the tripwire off.
void guard_hidden_writers();

} // namespace eagerlayout
