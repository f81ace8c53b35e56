// Memory for the small objects that every op makes. A step leaves thousands alive until its backward pass,
// so what each costs is its cache and TLB misses: these lie together on huge pages, and are fetched ahead.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// One region of fixed size, which is handed out once and never given back.
class Arena {
 public:
  static constexpr size_t kLineBytes = 64;

  // Null once the region is used up.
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
  // Zero if there is no region.
  static inline const uintptr_t start_ = map();
  static inline std::atomic<size_t> used_ = 0;
};

enum class Threads { Any, UnderLock };

// A base for a final class `T`. It never waits: a thread that finds the free list in use goes to the heap,
// and so does the child of a fork that happened just then.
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
      Block* block = new (memory) Block{left_at_door_.load()};
      while (!left_at_door_.compare_exchange_weak(block->next, block)) {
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
    Block* block = first_ ? first_ : left_at_door_.exchange(nullptr);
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
  static inline std::atomic<Block*> left_at_door_ = nullptr;
#endif
};

} // namespace eagerlayout
