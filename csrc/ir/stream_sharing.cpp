#include "ir/stream_sharing.h"

#include "device/free_hook.h"
#include "device/streams.h"
#include "ir/pending_writes.h"
#include "ir/stream_uses.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

// The storages that this thread's op uses away from their home lanes.
thread_local c10::SmallVector<std::pair<c10::StorageImpl*, Lane*>, 8> joined;

bool is_home(const BorrowedStorage* borrowed, const Lane& lane) {
  return borrowed && borrowed->home ? borrowed->home == &lane : lane.is_default();
}

// Torch's allocator gives freed memory straight back to the stream that allocated it. The program knows when
// its next allocation there is, and has that stream wait first. It does not know when ours is.
void before_free(c10::StorageImpl& storage) noexcept {
  if (thread_state.is_launch_thread || in_forked_child() || !Py_IsInitialized()) {
    return;
  }
  const Lock lock;
  const BorrowedStorage* borrowed = find_record(&storage);
  const auto is_away = [&](const StreamUse& use) {
    return !use.is_recorded && !is_home(borrowed, *use.lane);
  };
  if (!borrowed || std::ranges::none_of(borrowed->uses, is_away)) {
    return;
  }
  try {
    const ErrorsIgnored ignored;
    Queue::of(storage.device()).drain("memory that two streams used was freed");
    const QueueScope at_home(
        borrowed->home ? *borrowed->home : Lane::of(c10::Stream(c10::Stream::DEFAULT, storage.device())));
    for (const StreamUse& use : borrowed->uses) {
      is_away(use) ? follow({use.lane, use.last}) : void();
    }
  } catch (const std::exception&) {
    // The device has failed, which the program's next call reports.
  }
}

} // namespace

void note_allocated(const c10::Storage& storage, Lane& lane) {
  // An op may return its argument without saying so, as a collective does. If another lane allocated that, it
  // has a record.
  if (!find_record(storage.unsafeGetStorageImpl())) {
    find_or_add_record(storage).home = &lane;
  }
}

void note_recorded(const c10::Storage& storage, Lane& lane) {
  use_on(find_or_add_record(storage), lane).is_recorded = true;
}

void finish_joins() {
  for (const auto& [storage, lane] : std::exchange(joined, {})) {
    if (BorrowedStorage* borrowed = find_record(storage)) {
      note_use(*borrowed, *lane, /*is_written=*/false);
    }
  }
}

void note_filled(const c10::Storage& storage, Mark filled) {
  if (storage.device().is_cuda()) {
    BorrowedStorage& borrowed = find_or_add_record(storage);
    borrowed.home = filled.lane;
    borrowed.uses = {{filled.lane, mark_work(*filled.lane).epoch, filled.epoch}};
  }
}

void join_other_streams(const c10::Storage& storage, c10::function_ref<bool()> is_written) {
  BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl());
  Lane& lane = Lane::current(storage.device());
  // In another context, even the default lane's stream is another one.
  const Lane* own = is_current(lane) ? &lane : nullptr;
  if (borrowed) {
    if (borrowed->pending_write >= 0 && &pending_writes.all[borrowed->pending_write].value->lane != own) {
      perform_pending_writes();
    }
    const auto reads_elsewhere = [&](const Node* reader) { return &reader->lane != own; };
    if (std::ranges::any_of(borrowed->readers, reads_elsewhere) && is_written()) {
      release(storage, "written in place on another stream");
    }
    if (std::ranges::any_of(borrowed->uses, [&](const StreamUse& use) { return use.lane != own; })) {
      follow_uses(*borrowed, is_written());
    }
  }
  if (own && !is_home(borrowed, lane)) {
    note_use(borrowed ? *borrowed : find_or_add_record(storage), lane, /*is_written=*/false);
    joined.emplace_back(storage.unsafeGetStorageImpl(), &lane);
    hook_free(*storage.unsafeGetStorageImpl(), &before_free);
  }
}

void finish_uses(const c10::Storage& storage) {
  if (const BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl())) {
    for (const StreamUse& use : borrowed->uses) {
      finish({use.lane, use.last});
    }
  }
}

} // namespace eagerlayout
