#include "ir/pending_writes.h"

#include "base/lock.h"
#include "base/state.h"

namespace eagerlayout {

PendingWrite* pending_write_to(const BorrowedStorage& borrowed, const at::Tensor& tensor) {
  if (borrowed.pending_write < 0) {
    return nullptr;
  }
  PendingWrite& write = pending_writes.all[borrowed.pending_write];
  const Operand& written = write.destination;
  const bool is_same = written.offset == tensor.storage_offset() && written.dtype == tensor.scalar_type() &&
      tensor.sizes().equals(written.sizes) && tensor.strides().equals(written.strides);
  return is_same && (!write.owner || write.owner == this_thread()) ? &write : nullptr;
}

void end_write(BorrowedStorage& borrowed) {
  PendingWrite& write = pending_writes.all[std::exchange(borrowed.pending_write, -1)];
  const Use value = std::move(write.value);
  const c10::Storage storage = std::move(write.destination.storage);
  value->is_written_later = false;
  if (write.hook) {
    write.hook->perform_write = nullptr;
  }
  disarm_if_unused(borrowed, storage);
  keep_until_unlocked(storage);
}

void forget_finished_writes() {
  std::erase_if(pending_writes.all, [](const PendingWrite& write) { return !write.value; });
  for (int index = 0; const PendingWrite& write : pending_writes.all) {
    write.destination.borrowed->pending_write = index++;
  }
  if (pending_writes.all.empty()) {
    pending_writes.perform = nullptr;
    process.has_pending_cpu_writes = false;
    pending_writes.are_due = pending_writes.are_urgent_on_cpu = pending_writes.are_urgent_on_gpu = false;
  }
}

} // namespace eagerlayout
