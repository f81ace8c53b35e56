#include "ir/stream_uses.h"

#include "base/state.h"
#include "device/streams.h"

namespace eagerlayout {

void note_use(BorrowedStorage& borrowed, Lane& lane, bool is_written) {
  if (!lane.device().is_cuda()) {
    return;
  }
  const auto found = std::ranges::find(borrowed.uses, &lane, &StreamUse::lane);
  StreamUse& use = found == borrowed.uses.end() ? borrowed.uses.emplace_back(&lane) : *found;
  use.last = mark_work(lane).epoch;
  use.last_write = is_written ? use.last : use.last_write;
}

void follow_uses(const BorrowedStorage& borrowed, bool is_written) {
  for (const StreamUse& use : borrowed.uses) {
    follow({use.lane, is_written ? use.last : use.last_write});
  }
}

bool has_readers_elsewhere(const BorrowedStorage& borrowed) {
  return std::ranges::any_of(borrowed.readers, [](const Node* reader) { return !is_current(reader->lane); });
}

void delay_reuse(BorrowedStorage& borrowed, const c10::Storage& storage) {
  // The CUDA graphs of torch.compile cannot rewind their pool past memory that another stream has used.
  if (!process.uses_side_streams.load(std::memory_order_relaxed) || process.has_used_pools) {
    return;
  }
  for (StreamUse& use : borrowed.uses) {
    if (!use.lane->capture && storage.data() && !std::exchange(use.is_recorded, true)) {
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(storage.data_ptr(), use.lane->stream);
    }
  }
}

} // namespace eagerlayout
