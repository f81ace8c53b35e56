// For explain(): counts the ops that run outside every block, which the interceptor never sees.
//
// An observer of every thread's ops does that. It only counts, and takes neither the Lock nor the GIL: the
// thread that has one of those may be waiting for the observed thread.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Needs the GIL.
void watch_uncovered_ops(bool on);

// Reports the ops that have been counted since the last call.
void report_uncovered_ops();

} // namespace eagerlayout
