// Stride arithmetic. Pure: no tensors and no state.
//
// Callers never pass a shape with zero elements. The stride of a size-1 dimension addresses nothing, so it is
// ignored when layouts are compared, but it is reproduced exactly in the strides that the program sees. A
// broadcast dimension has stride 0.
#pragma once

#include "base/common.h"

namespace eagerlayout {

struct Strided {
  IntArrayRef sizes, strides;
};

Dims row_major_strides(IntArrayRef sizes);

// Dimension 1 innermost and the rest in order, for any rank from 3.
Dims channels_last_strides(IntArrayRef sizes);

Dims format_strides(IntArrayRef sizes, at::MemoryFormat format);

// Whether two sets of strides address the same elements.
bool same_layout(IntArrayRef sizes, IntArrayRef a, IntArrayRef b);

// Whether the layout is non-overlapping and dense.
bool is_dense(IntArrayRef sizes, IntArrayRef strides);

// Whether strides decrease from the first dimension to the last. Gaps and broadcast dimensions are allowed.
bool is_row_major(IntArrayRef sizes, IntArrayRef strides);

// The strides of empty_like() and clone().
Dims preserved_strides(Strided input);

// The strides that TensorIterator gives the output of shape `sizes`. A scalar is an operand of rank 0.
Dims iterator_strides(IntArrayRef sizes, c10::ArrayRef<Strided> operands);

// Widens `sizes` to broadcast with `other`; false if they do not broadcast.
bool broadcast_into(Dims& sizes, IntArrayRef other);

// How a view indexes its dense base. The view starts at the base index `offsets`. One step along view
// dimension i is `steps[i]` along base dimension `dims[i]`, which is -1 for a size-1 or broadcast dimension.
struct Placement {
  Dims dims, steps, offsets;
  // Set if place() fails because view dimension `split_dim` spans several base dimensions, and splitting off
  // an inner factor of `split_size` would help.
  int64_t split_dim = -1, split_size = 0;
};
// Fills `placement`. Returns false unless each view dimension lies within one base dimension.
bool place(Strided view, int64_t offset, Strided base, Placement& placement);

// Rewrites the `strides` and `offset` of a view, whose base has the dense strides `base.strides`, for the
// same base laid out with `physical` strides. Returns false if strides cannot express the result.
bool relocate(IntArrayRef sizes, Dims& strides, int64_t& offset, Strided base, IntArrayRef physical);

// Sorts `order`, which lists dimensions from innermost to outermost, as TensorIterator does. `compare(a, b)`
// is positive if a belongs outside b, negative if inside, and zero if it is ambiguous.
template <class Order, class Compare>
void sort_dimensions(Order& order, Compare compare) {
  for (size_t next = 1; next < order.size(); ++next) {
    size_t moving = next;
    for (size_t before = next; before-- > 0;) {
      const int verdict = compare(order[before], order[moving]);
      if (verdict < 0) {
        break;
      }
      if (verdict > 0) {
        std::swap(order[before], order[moving]);
        moving = before;
      }
    }
  }
}

// Dense strides with the dimensions in `order`, innermost first.
Dims dense_strides(IntArrayRef sizes, IntArrayRef order);

} // namespace eagerlayout
