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
    // The program's tensor, if the kernel writes to one.
    const at::Tensor* destination = nullptr;
  };

  void append(const Operand& operand, bool is_written = false) {
    pointers.push_back({operand.storage.unsafeGetStorageImpl(), operand.borrowed, words.size(), is_written});
    words.push_back(operand.offset_bytes());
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
