// A pool allocator for the small objects that every op creates. A training step keeps thousands alive until
// its backward pass, so cache and TLB misses dominate their cost. The pool packs them on huge pages, and
// prefetches the next free block.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// A bump allocator over one mapping of fixed size. It never takes memory back.
class Arena {
 public:
  static constexpr size_t kLineBytes = 64;

  // Returns null once the arena is full.
  static void* take(size_t bytes);
  static size_t bytes_taken() {
    return std::min<size_t>(used_, kBytes);
  }
  static bool holds(const void* memory) {
    return start_ && reinterpret_cast<uintptr_t>(memory) - start_ < kBytes;
  }

 private:
  static constexpr size_t kBytes = 8 << 20;
  static uintptr_t map();
  // Zero if mmap failed.
  static inline const uintptr_t start_ = map();
  static inline std::atomic<size_t> used_ = 0;
};

// Who may allocate and free a type: any thread, or only the holder of the Lock.
enum class Threads { Any, UnderLock };

// A CRTP base that gives the final class `T` a free list of arena memory. It never blocks: a thread that
// finds the list in use allocates from the heap, and so does a child process that was forked while it was in
// use.
template <class T, Threads threads = Threads::Any>
class Pooled {
#ifndef __SANITIZE_ADDRESS__
 public:
  static void* operator new(size_t bytes) {
    void* memory = nullptr;
    if (enter()) {
      memory = take();
      leave();
    }
    return memory ? memory : ::operator new(bytes);
  }

  static void operator delete(void* memory) {
    if (!Arena::holds(memory)) {
      ::operator delete(memory);
    } else if (enter()) {
      first_ = new (memory) Block{first_};
      leave();
    } else {
      Block* block = new (memory) Block{freed_while_busy_.load()};
      while (!freed_while_busy_.compare_exchange_weak(block->next, block)) {
      }
    }
  }

 private:
  struct Block {
    Block* next;
  };

  static bool enter() {
    return threads == Threads::UnderLock || !in_use_.test_and_set(std::memory_order_acquire);
  }
  static void leave() {
    if (threads != Threads::UnderLock) {
      in_use_.clear(std::memory_order_release);
    }
  }

  static void* take() {
    Block* block = first_ ? first_ : freed_while_busy_.exchange(nullptr);
    if (!block) {
      return Arena::take(sizeof(T));
    }
    first_ = block->next;
    for (size_t offset = 0; first_ && offset < sizeof(T); offset += Arena::kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const char*>(first_) + offset, 1);
    }
    return block;
  }

  static inline std::atomic_flag in_use_;
  static inline Block* first_ = nullptr;
  // Blocks that were freed while the list was in use.
  static inline std::atomic<Block*> freed_while_busy_ = nullptr;
#endif
};

} // namespace eagerlayout
