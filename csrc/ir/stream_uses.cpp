#include "ir/stream_uses.h"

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

} // namespace eagerlayout
