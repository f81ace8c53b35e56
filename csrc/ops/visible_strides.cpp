#include "ops/visible_strides.h"

#include "base/strides.h"

namespace eagerlayout {

Dims visible_strides(VisibleRule rule, IntArrayRef sizes, c10::ArrayRef<const at::Tensor*> operands) {
  switch (rule) {
    case VisibleRule::Contiguous:
      return row_major_strides(sizes);
    case VisibleRule::ChannelsLast:
      return channels_last_strides(sizes);
    case VisibleRule::Preserved:
      return preserved_strides({operands[0]->sizes(), operands[0]->strides()});
    case VisibleRule::Suggested: {
      const at::MemoryFormat format = operands[0]->suggest_memory_format();
      const auto agrees = [&](const at::Tensor* other) { return other->suggest_memory_format() == format; };
      const bool unanimous = std::all_of(operands.begin(), operands.end(), agrees);
      return format_strides(sizes, unanimous ? format : at::MemoryFormat::Contiguous);
    }
    case VisibleRule::Iterator:
      break;
  }
  c10::SmallVector<Strided, 4> layouts;
  for (const at::Tensor* operand : operands) {
    layouts.push_back(operand ? Strided{operand->sizes(), operand->strides()} : Strided{});
  }
  return iterator_strides(sizes, layouts);
}

} // namespace eagerlayout
