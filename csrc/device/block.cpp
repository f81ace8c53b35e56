#include "device/block.h"

namespace eagerlayout {
namespace {

void drop_shares(Block* block, int64_t count) {
  if (block->owners.fetch_sub(count, std::memory_order_acq_rel) == count) {
    delete block;
  }
}

void drop_storages_share(void* context) {
  auto* block = static_cast<Block*>(context);
  drop_shares(block, block->storages_share);
}

} // namespace

int64_t Block::address(c10::Device device) {
  if (!memory) {
    const c10::OptionalDeviceGuard guard(device);
    memory = allocator_of(device.type())->allocate(bytes);
  }
  return reinterpret_cast<int64_t>(memory.get());
}

void DropBlock::operator()(Block* block) const {
  drop_shares(block, 1);
}

c10::DataPtr late_memory(size_t bytes, c10::Device device) {
  auto* block = new Block;
  block->bytes = bytes;
  return {nullptr, block, &drop_storages_share, device};
}

Block* block_of(const c10::StorageImpl& storage) {
  return storage.data_ptr().cast_context<Block>(&drop_storages_share);
}

BlockPtr share_memory(c10::StorageImpl& storage) {
  Block* block = block_of(storage);
  if (!block) {
    block = new Block;
    block->bytes = storage.nbytes();
    block->memory = storage.set_data_ptr(
        {const_cast<void*>(storage.data()), block, &drop_storages_share, storage.device()});
  }
  --block->storages_share;
  return BlockPtr(block);
}

void show_address(c10::StorageImpl& storage) {
  if (Block* block = storage.data() ? nullptr : block_of(storage)) {
    auto* const address = reinterpret_cast<void*>(block->address(storage.device()));
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap({address, block, &drop_storages_share, storage.device()});
  }
}

c10::DataPtr take_memory(c10::StorageImpl& storage) {
  Block* block = block_of(storage);
  c10::DataPtr own = storage.set_data_ptr(c10::DataPtr(nullptr, storage.device()));
  return block ? std::move(block->memory) : std::move(own);
}

} // namespace eagerlayout
