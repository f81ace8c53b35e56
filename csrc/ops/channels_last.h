// Decides whether an op's own kernel may be given channels-last inputs. Needs the Lock.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

inline bool is_image(const at::Tensor& tensor) {
  return tensor.dim() == 4 || tensor.dim() == 5;
}

// Every image that the op reads must look contiguous to the program: only then do we know that eager's
// results would be contiguous.
bool may_run_channels_last(const Call& call, const Rule& rule);

} // namespace eagerlayout
