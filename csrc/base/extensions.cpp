#include "base/extensions.h"

#include "base/common.h"
#include "base/loaded_libraries.h"

namespace eagerlayout {
namespace {

struct Extensions {
  // Not the Lock, whose holder may be waiting for the thread that loads a kernel.
  std::mutex mutex;
  ska::flat_hash_set<Elf64_Addr> trusted_bases;
  std::vector<std::string> trusted_folders;
  // count_library_loads() when `is_any_loaded` was worked out.
  uint64_t loads = 0;
  bool is_any_loaded = false;
};

std::atomic<bool> dlpack_table_is_taken = false;

bool is_torchs_library(std::string_view name) {
  return std::ranges::any_of(
      std::array{
          "libc10.",
          "libc10_cuda.",
          "libtorch.",
          "libtorch_cpu.",
          "libtorch_cuda",
          "libtorch_python.",
          "libshm."},
      [&](const char* start) { return name.starts_with(start); });
}

bool is_extension(const LoadedLibrary& library) {
  const char* const names = dynamic_table<const char>(library, DT_STRTAB);
  const auto needs_torch = [&](const Elf64_Dyn& entry) {
    return entry.d_tag == DT_NEEDED && is_torchs_library(names + entry.d_un.d_val);
  };
  const Extensions& known = immortal<Extensions>();
  const auto holds_it = [&](const std::string& folder) { return library.path.starts_with(folder + "/"); };
  return !known.trusted_bases.count(library.base) &&
      std::ranges::any_of(dynamic_section(library), needs_torch) &&
      !is_torchs_library(library.path.substr(library.path.rfind('/') + 1)) &&
      std::ranges::none_of(known.trusted_folders, holds_it);
}

} // namespace

bool extension_may_keep_addresses() {
  Extensions& extensions = immortal<Extensions>();
  const std::lock_guard<std::mutex> lock(extensions.mutex);
  if (const uint64_t loads = count_library_loads(); std::exchange(extensions.loads, loads) != loads) {
    extensions.is_any_loaded = any_library(is_extension);
  }
  return extensions.is_any_loaded || dlpack_table_is_taken;
}

void trust_libraries_in(std::string folder) {
  Extensions& extensions = immortal<Extensions>();
  const std::lock_guard<std::mutex> lock(extensions.mutex);
  extensions.trusted_folders.push_back(std::move(folder));
  extensions.loads = 0;
}

void trust_library_of(const void* function) {
  Dl_info library;
  TORCH_INTERNAL_ASSERT(dladdr(function, &library));
  Extensions& extensions = immortal<Extensions>();
  const std::lock_guard<std::mutex> lock(extensions.mutex);
  extensions.trusted_bases.insert(reinterpret_cast<Elf64_Addr>(library.dli_fbase));
  extensions.loads = 0;
}

void note_dlpack_table_taken() {
  dlpack_table_is_taken = true;
}

} // namespace eagerlayout
