// Computes values that nothing has asked for, at a point where the program expects all work to be issued.
#pragma once

#include "tensor/pending_values.h"

namespace eagerlayout {

// Computes pending values. Hidden layouts remain.
void flush(const char* reason, Whose whose = Whose::ThisThreads);

// Makes every tensor plain.
void materialise_all(const char* reason);

} // namespace eagerlayout
