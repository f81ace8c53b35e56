#include "base/loaded_libraries.h"

#include <algorithm>

namespace eagerlayout {

bool any_library(const std::function<bool(const LoadedLibrary&)>& test) {
  auto* context = &test;
  return dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) -> int {
        return (**static_cast<decltype(context)*>(data))(
            {library->dlpi_name, library->dlpi_addr, {library->dlpi_phdr, library->dlpi_phnum}});
      },
      &context);
}

uint64_t count_library_loads() {
  uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* first, size_t, void* count) {
        *static_cast<uint64_t*>(count) = first->dlpi_adds;
        return 1;
      },
      &loads);
  return loads;
}

std::span<const Elf64_Dyn> dynamic_section(const LoadedLibrary& library) {
  const auto segment = std::ranges::find(library.segments, PT_DYNAMIC, &Elf64_Phdr::p_type);
  if (segment == library.segments.end()) {
    return {};
  }
  const auto* const first = reinterpret_cast<const Elf64_Dyn*>(library.base + segment->p_vaddr);
  const Elf64_Dyn* end = first;
  while (end->d_tag != DT_NULL) {
    ++end;
  }
  return {first, end};
}

Elf64_Xword dynamic_entry(const LoadedLibrary& library, Elf64_Sxword tag) {
  const std::span<const Elf64_Dyn> entries = dynamic_section(library);
  const auto found = std::ranges::find(entries, tag, &Elf64_Dyn::d_tag);
  return found == entries.end() ? 0 : found->d_un.d_val;
}

} // namespace eagerlayout
