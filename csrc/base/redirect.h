// Replaces a function that a shared library exports, by changing what the dynamic linker binds its name to.
// No machine code changes.
#pragma once

namespace eagerlayout {

// Sends calls of `function` to `replacement`, from the libraries that are loaded and from those that load
// later. `original` is set first, and is then the only way to reach the function. Returns false if some calls
// may not be redirected, as where the system forbids writing to the linker's tables.
//
// Call it from a static initialiser: the linker's lock is then held, so no other library is half loaded.
bool redirect_calls(void* function, void* replacement, void*& original);

} // namespace eagerlayout
