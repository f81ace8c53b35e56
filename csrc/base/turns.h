// Lets threads that each issue many GPU ops take turns, in the order in which they ask.
//
// Torch releases the GIL around each op, so such threads would otherwise hand the GIL and the Lock back and
// forth at every op, which takes several times as long as recording one. A thread that waits for its turn
// wants neither. Turns affect only speed: they exclude nothing, and every wait is bounded.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Before each op on a GPU. May wait, except inside the runtime, in a backward pass or in a cast. Returns
// whether it did.
bool take_turn(const c10::OperatorHandle& op);

// The thread is about to wait for the GPU or to leave its block, so another need not wait for it.
void end_turn();

} // namespace eagerlayout
