// Reads the dynamic linker's records of the shared libraries in this process.
#pragma once

#include <link.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace eagerlayout {

struct LoadedLibrary {
  // Empty for the executable.
  std::string_view path;
  Elf64_Addr base;
  std::span<const Elf64_Phdr> segments;
};

// Stops at the first library that passes the test. None is unloaded meanwhile, so the test must not load one.
bool any_library(const std::function<bool(const LoadedLibrary&)>& test);

// Grows whenever a library is loaded. Cheap.
uint64_t count_library_loads();

std::span<const Elf64_Dyn> dynamic_section(const LoadedLibrary& library);

// The value of an entry in the library's dynamic section, or zero.
Elf64_Xword dynamic_entry(const LoadedLibrary& library, Elf64_Sxword tag);

template <class Entry>
Entry* dynamic_table(const LoadedLibrary& library, Elf64_Sxword tag) {
  const Elf64_Addr address = dynamic_entry(library, tag);
  // On most architectures the linker has added the base already.
  return reinterpret_cast<Entry*>(address < library.base ? library.base + address : address);
}

} // namespace eagerlayout
