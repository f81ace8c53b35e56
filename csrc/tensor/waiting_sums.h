// A sum over outer dimensions, such as a bias's gradient, stays pending so that it can join a kernel that
// reads its input anyway (see fusion/siblings.h). These functions evaluate the sums that find no such kernel.
// Needs the Lock.
#pragma once

namespace eagerlayout {

// Evaluates every waiting sum. Called before an op that is not deferred.
void settle_waiting_sums();

// Called after each recorded op. Computes the sums that have waited too long, and makes sure that none
// outlasts a backward pass.
void expire_waiting_sums();

} // namespace eagerlayout
