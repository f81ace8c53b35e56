// Runs work on torch's own CPU threads.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Calls `task` with each number below `count`. It must not throw.
void run_tasks(int64_t count, c10::function_ref<void(int64_t)> task);

} // namespace eagerlayout
