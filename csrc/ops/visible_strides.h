// The strides that eager gives an op's result.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// How eager lays out a result. Mirrors eagerlayout.lowering.strides.Strides.
enum class VisibleRule { Contiguous, ChannelsLast, Preserved, Iterator, Suggested };

// `operands` are the tensors that the rule looks at; null stands for a scalar.
Dims visible_strides(VisibleRule rule, IntArrayRef sizes, c10::ArrayRef<const at::Tensor*> operands);

} // namespace eagerlayout
