// Computes values that nothing has asked for, at a point where the program expects all work to be issued.
#pragma once

#include "tensor/pending_values.h"

namespace eagerlayout {

// All but the side streams that another thread used last.
bool is_own_lane(const Lane& lane);

// Evaluates the lanes' pending values, and drains the queues. Their tensors stay lazy, and keep their hidden
// layouts.
void flush(const char* reason, Lanes lanes = is_own_lane, Whose whose = Whose::ThisThreads);

// Makes the lanes' lazy tensors plain.
void materialise_all(const char* reason, Lanes lanes);

// The same without computing them, and gives up the lanes' pending writes. Needs an exclusive Lock.
void abandon_values(Lanes lanes);

} // namespace eagerlayout
