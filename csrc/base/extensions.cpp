#include "base/extensions.h"

#include <filesystem>

#include "base/common.h"
#include "base/loaded_libraries.h"

namespace eagerlayout {
namespace {

struct Extensions {
  std::vector<std::string> trusted_folders;
  // count_library_loads() when `is_any_loaded` was worked out.
  uint64_t loads = 0;
  bool is_any_loaded = false;
};

std::atomic<bool> dlpack_table_is_taken = false;

bool is_torchs_library(std::string_view name) {
  return std::ranges::any_of(
      std::array{"libc10.", "libc10_cuda.", "libtorch.", "libtorch_cpu.", "libtorch_cuda", "libtorch_python.", "libshm."},
      [&](const char* start) { return name.starts_with(start); });
}

bool is_extension(const LoadedLibrary& library) {
  const char* const names = dynamic_table<const char>(library, DT_STRTAB);
  const auto needs_torch = [&](const Elf64_Dyn& entry) {
    return entry.d_tag == DT_NEEDED && is_torchs_library(names + entry.d_un.d_val);
  };
  Dl_info ours;
  dladdr(&dlpack_table_is_taken, &ours);
  const auto holds_it = [&](const std::string& folder) { return library.path.starts_with(folder + "/"); };
  return std::ranges::any_of(dynamic_section(library), needs_torch) && library.path != ours.dli_fname &&
      !is_torchs_library(std::filesystem::path(library.path).filename().native()) &&
      std::ranges::none_of(immortal<Extensions>().trusted_folders, holds_it);
}

} // namespace

bool extension_may_keep_addresses() {
  Extensions& extensions = immortal<Extensions>();
  if (const uint64_t loads = count_library_loads(); std::exchange(extensions.loads, loads) != loads) {
    extensions.is_any_loaded = std::ranges::any_of(loaded_libraries(), is_extension);
  }
  return extensions.is_any_loaded || dlpack_table_is_taken;
}

void trust_libraries_in(std::string folder) {
  immortal<Extensions>().trusted_folders.push_back(std::move(folder));
  immortal<Extensions>().loads = 0;
}

void note_dlpack_table_taken() {
  dlpack_table_is_taken = true;
}

} // namespace eagerlayout
