// A sum over outer dimensions, such as a bias's gradient, waits for a kernel that reads its input anyway (see
// fusion/siblings.h). These end the wait of those that find none. Needs the Lock.
#pragma once

namespace eagerlayout {

// Computes the sums that found no kernel to join, before an op that runs at once. Needs the Lock.
void settle_waiting_sums();

// Called after each recorded op. Computes the sums that have waited too long, and makes sure that none
// outlasts a backward pass.
void expire_waiting_sums();

} // namespace eagerlayout
