// Loans of the program's storages to queued commands. Needs the Lock.
//
// Invariant: until the last command that uses a plain storage has been issued, the storage is alive and
// armed, so that torch's allocator cannot hand its memory out, and a writer waits. If a command writes the
// storage, its only tensor has a read hook, so that a reader waits too.
#pragma once

#include "device/queue.h"
#include "ir/node.h"

namespace eagerlayout {

// Lends an armed storage to the queue's prepared command.
void lend(BorrowedStorage& borrowed, Queue& queue, bool is_written);

// Waits for the commands that use the storage, and ends its loan.
void end_loan(BorrowedStorage& borrowed);

// Ends the loans whose commands have been issued. Takes the Lock if there are loans.
void end_finished_loans();

// A storage that was never lent before is likely a temporary, which eager would free at once. Waits until
// such loans keep little memory alive. Raises no error.
void limit_loans();

// Performs the pending writes, waits until all queued commands have been issued, and ends their loans. Takes
// the Lock.
void drain_queues(const char* reason);

} // namespace eagerlayout
