// Cheaper entry into the dispatcher while a mode is on.
#pragma once

namespace eagerlayout {

// With any mode on, each call first passes torch's PythonTLSSnapshot fallback, which packs every argument
// into a stack only for the next kernel to unpack it. This gives the commonest ops a kernel that does what
// the fallback does and leaves the arguments as they are. A call that the front would only pass on runs
// from here with the mode off.
void register_fast_paths();

} // namespace eagerlayout
