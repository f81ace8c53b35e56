// A kernel's arguments, in which each pointer is still a storage and an offset. Needs the Lock.
#pragma once

#include "device/kernel.h"
#include "ir/operand.h"

namespace eagerlayout {

// Owns nothing: the storages must outlive it.
struct KernelArguments {
  struct Pointer {
    c10::StorageImpl* storage;
    // As in Operand.
    BorrowedStorage* borrowed;
    // The word that holds the offset in bytes.
    size_t position;
    bool is_written = false;
  };

  // Has the operand's address added to the word at `position`.
  void bind(size_t position, const Operand& operand, bool is_written) {
    pointers.push_back({operand.storage.unsafeGetStorageImpl(), operand.borrowed, position, is_written});
    words[position] += operand.offset_bytes();
  }
  void append(const Operand& operand, bool is_written = false) {
    words.push_back(0);
    bind(words.size() - 1, operand, is_written);
  }
  void append(const KernelArguments& more) {
    for (Pointer pointer : more.pointers) {
      pointer.position += words.size();
      pointers.push_back(pointer);
    }
    words.append(more.words);
  }

  Arguments words;
  c10::SmallVector<Pointer, 32> pointers = {};
};

} // namespace eagerlayout
