// Forcing values that nothing has asked for: at a point where the program expects work to be done, or to
// bound the memory that pending values keep alive.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// Whose values on the CPU a flush takes. It takes every thread's on a GPU.
enum class Whose { ThisThreads, AllThreads };

// Computes pending values. Hidden layouts remain.
void flush(const char* reason, Whose whose = Whose::ThisThreads);

// Makes every tensor plain.
void restore_all(const char* reason);

// Counts one recorded op, and now and then forces old values that pin more memory than they would take.
// Needs the Lock.
void limit_pinned_memory();

// Computes the sums that found no kernel to join, before an op that runs at once. Needs the Lock.
void settle_waiting_sums();

// Frees what the runtime holds for tensors that have died. A quick sweep takes only what it kept for weights.
enum class Sweep { Quick, Thorough };
void sweep(Sweep extent);

} // namespace eagerlayout
