#include "base/redirect.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <span>

#include "base/loaded_libraries.h"

namespace eagerlayout {
namespace {

std::span<const Elf64_Rela> relocations(const LoadedLibrary& library, Elf64_Sxword table, Elf64_Sxword size) {
  return {dynamic_table<const Elf64_Rela>(library, table), dynamic_entry(library, size) / sizeof(Elf64_Rela)};
}

// Writes one word of a library, and leaves its page with the protection that the linker gave it.
bool overwrite(const LoadedLibrary& library, Elf64_Addr& word, Elf64_Addr value) {
  const Elf64_Addr address = reinterpret_cast<Elf64_Addr>(&word), page_bytes = sysconf(_SC_PAGESIZE);
  const auto page_of = [&](Elf64_Addr inside) { return inside & ~(page_bytes - 1); };
  int protection = PROT_READ;
  bool is_sealed = false;
  for (const Elf64_Phdr& segment : library.segments) {
    const Elf64_Addr begin = library.base + segment.p_vaddr, end = begin + segment.p_memsz;
    if (segment.p_type == PT_LOAD && begin <= address && address < end) {
      protection |= (segment.p_flags & PF_W ? PROT_WRITE : 0) | (segment.p_flags & PF_X ? PROT_EXEC : 0);
    }
    is_sealed |= segment.p_type == PT_GNU_RELRO && page_of(begin) <= address && address < page_of(end);
  }
  void* const page = reinterpret_cast<void*>(page_of(address));
  if (mprotect(page, page_bytes, protection | PROT_WRITE) != 0) {
    return false;
  }
  std::atomic_ref(word).store(value);
  return mprotect(page, page_bytes, is_sealed ? PROT_READ : protection) == 0;
}

// Changes the references that the linker has bound already.
bool rebind(const LoadedLibrary& library, Elf64_Addr from, Elf64_Addr to) {
  for (const auto table :
       {relocations(library, DT_JMPREL, DT_PLTRELSZ), relocations(library, DT_RELA, DT_RELASZ)}) {
    for (const Elf64_Rela& relocation : table) {
      if (ELF64_R_SYM(relocation.r_info) == STN_UNDEF || relocation.r_offset % sizeof(Elf64_Addr) != 0) {
        continue;
      }
      Elf64_Addr& slot = *reinterpret_cast<Elf64_Addr*>(library.base + relocation.r_offset);
      if (slot == from && !overwrite(library, slot, to)) {
        return false;
      }
    }
  }
  return true;
}

// A constructor has two names for one address. Changes those by which its own library calls it.
bool redefine_aliases(const LoadedLibrary& library, Elf64_Addr from, Elf64_Addr to) {
  return std::ranges::all_of(relocations(library, DT_JMPREL, DT_PLTRELSZ), [&](const Elf64_Rela& call) {
    Elf64_Sym& name = dynamic_table<Elf64_Sym>(library, DT_SYMTAB)[ELF64_R_SYM(call.r_info)];
    return library.base + name.st_value != from || overwrite(library, name.st_value, to - library.base);
  });
}

} // namespace

bool redirect_calls(void* function, void* replacement, void*& original) {
  Dl_info found;
  Elf64_Sym* symbol = nullptr;
  if (!dladdr1(function, &found, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT) || !symbol ||
      found.dli_saddr != function || symbol->st_shndx == SHN_UNDEF) {
    return false;
  }
  // Not `function`, which the compiler may load again from a slot that is about to change.
  original = found.dli_saddr;
  const auto from = reinterpret_cast<Elf64_Addr>(original), to = reinterpret_cast<Elf64_Addr>(replacement);
  const Elf64_Addr base = from - symbol->st_value;
  bool has_new_value = false;
  const bool has_failed = any_library([&](const LoadedLibrary& library) {
    // The symbol's value serves the references that are yet to be bound.
    if (library.base == base) {
      has_new_value = overwrite(library, symbol->st_value, to - base) && redefine_aliases(library, from, to);
    }
    return !rebind(library, from, to);
  });
  return has_new_value && !has_failed;
}

} // namespace eagerlayout
