#include "ir/stream_uses.h"

#include "device/streams.h"

namespace eagerlayout {

StreamUse& use_on(BorrowedStorage& borrowed, Lane& lane) {
  const auto found = std::ranges::find(borrowed.uses, &lane, &StreamUse::lane);
  return found == borrowed.uses.end() ? borrowed.uses.emplace_back(&lane) : *found;
}

void note_use(BorrowedStorage& borrowed, Lane& lane, bool is_written) {
  if (!lane.device().is_cuda()) {
    return;
  }
  StreamUse& use = use_on(borrowed, lane);
  use.last = mark_work(lane).epoch;
  use.last_write = is_written ? use.last : use.last_write;
}

void follow_uses(const BorrowedStorage& borrowed, bool is_written) {
  for (const StreamUse& use : borrowed.uses) {
    follow({use.lane, is_written ? use.last : use.last_write});
  }
}

} // namespace eagerlayout
