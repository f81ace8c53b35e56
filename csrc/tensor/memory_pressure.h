// Bounds the memory that only pending values, or the runtime's caches, keep alive.
#pragma once

namespace eagerlayout {

// Called after each recorded op. Now and then computes old values that retain more memory than they would
// take themselves. Needs the Lock.
void limit_retained_memory(c10::Device device);

// Forgets how much memory the program has held lately. Needs the Lock.
void reset_recent_peak();

// Frees what the runtime holds for tensors that have died. A quick sweep covers only cached weights and
// private copies of weights.
enum class Sweep { Quick, Thorough };
void sweep(Sweep extent);

} // namespace eagerlayout
