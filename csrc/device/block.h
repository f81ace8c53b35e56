// Device memory that queued commands share with a private storage. The launch thread sees only the block, so
// the storage and its reference count stay with the program's threads. A block gets its memory from the first
// command that writes it, and frees it after the last that reads it. Memory is therefore allocated and freed
// in the queue's order, and its peak does not depend on how far the launch thread is behind.
//
// Invariant: torch's allocator never has memory back while a queued command will use it.
#pragma once

#include "base/pool.h"

namespace eagerlayout {

// A command's position in its queue, counted from 1. Zero stands for no command.
using Ticket = uint64_t;

struct Block final : Pooled<Block> {
  // Allocates the memory if there is none yet.
  int64_t address(c10::Device device);
  // If not, only queued commands can read the block.
  bool has_storage() const {
    return owners > kShares / 2;
  }

  static constexpr int64_t kShares = int64_t{1} << 62;

  // The storage's share of `owners`, from which it gives one to each command. Needs the Lock. This spares the
  // program's thread an atomic write to the launch thread's cache line for each operand.
  int64_t storages_share = kShares;
  // The last command that reads or writes the block. Needs the Lock.
  Ticket last_use = 0;

  // Puts the fields below on another cache line.
  std::array<char, Arena::kLineBytes - 16> padding;
  std::atomic<int64_t> owners = kShares;
  // Belongs to the launch thread until it has issued `last_use`.
  c10::DataPtr memory;
  size_t bytes = 0;
};

struct DropBlock {
  void operator()(Block* block) const;
};
using BlockPtr = std::unique_ptr<Block, DropBlock>;

// The pointer for a storage whose memory will come later. Its address is null until show_address().
c10::DataPtr late_memory(size_t bytes, c10::Device device);

// The functions below need the Lock.

// Null if the storage owns its memory directly.
Block* block_of(const c10::StorageImpl& storage);
// Moves the storage's memory into a block, unless it is in one, and returns a new reference to that.
BlockPtr share_memory(c10::StorageImpl& storage);
// Gives the storage its block's address. The block's last use must have been issued.
void show_address(c10::StorageImpl& storage);
// Takes the memory out of a storage, and out of its block. The block's last use must have been issued.
c10::DataPtr take_memory(c10::StorageImpl& storage);

} // namespace eagerlayout
