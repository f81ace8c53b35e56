// Whether native code other than torch's own could hold a tensor's address that the runtime never saw it
// take. Such code may read the tensor at any time, so no write to a plain tensor can then be late.
//
// Native code gets an address from a tensor by linking against torch, or through DLPack's C exchange table.
#pragma once

#include <string>

namespace eagerlayout {

bool extension_may_keep_addresses();

// Declares that the libraries in a folder run only inside ops, which the runtime sees.
void trust_libraries_in(std::string folder);
// The same for the library that holds a function.
void trust_library_of(const void* function);

void note_dlpack_table_taken();

} // namespace eagerlayout
