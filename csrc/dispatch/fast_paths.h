// Cheaper entry into the dispatcher while a mode is on.
#pragma once

namespace eagerlayout {

// With any mode on, each call first passes through torch's PythonTLSSnapshot fallback, which boxes every
// argument only for the next kernel to unbox it. This registers unboxed kernels that do the same job for the
// commonest ops. A call that the interceptor would only pass on runs from there with the mode off.
void register_fast_paths();

} // namespace eagerlayout
