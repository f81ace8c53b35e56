// Computes values that nothing has asked for, at a point where the program expects all work to be issued.
#pragma once

#include "tensor/pending_values.h"

namespace eagerlayout {

// Evaluates pending values, and drains the queues. Their tensors stay lazy, and keep their hidden layouts.
void flush(const char* reason, Whose whose = Whose::ThisThreads);

// Makes every lazy tensor plain.
void materialise_all(const char* reason);

} // namespace eagerlayout
