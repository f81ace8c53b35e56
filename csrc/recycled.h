// A free list for the small objects that every op makes. malloc keeps too few of one size at hand.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// A base for a final class `T`. It never waits: a thread that finds the list in use goes to the heap, and so
// does the child of a fork that happened just then.
template <class T>
class Recycled {
#ifndef __SANITIZE_ADDRESS__
 public:
  static void* operator new(size_t bytes) {
    Block* block = nullptr;
    if (!in_use_.test_and_set(std::memory_order_acquire)) {
      if ((block = first_)) {
        first_ = block->next;
        --count_;
      }
      in_use_.clear(std::memory_order_release);
    }
    return block ? block : ::operator new(bytes);
  }

  static void operator delete(void* memory) {
    if (!in_use_.test_and_set(std::memory_order_acquire)) {
      if (count_ < kMaxKept) {
        first_ = new (std::exchange(memory, nullptr)) Block{first_};
        ++count_;
      }
      in_use_.clear(std::memory_order_release);
    }
    if (memory) {
      ::operator delete(memory);
    }
  }

 private:
  struct Block {
    Block* next;
  };
  static constexpr int kMaxKept = 4096;

  static inline std::atomic_flag in_use_;
  static inline Block* first_ = nullptr;
  static inline int count_ = 0;
#endif
};

} // namespace eagerlayout
