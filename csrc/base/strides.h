// Stride arithmetic. Pure: no tensors and no state.
//
// Callers never pass an empty shape. The stride of a size-1 dimension addresses nothing, so it is ignored
// when layouts are compared, yet it is reproduced exactly in visible strides, where the program can see it.
// A broadcast dimension has stride 0.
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

// Whether the elements fill a block of memory, each once.
bool is_dense(IntArrayRef sizes, IntArrayRef strides);

// Whether the dimensions lie in memory from first to last, gaps and broadcasts allowed.
bool is_row_major(IntArrayRef sizes, IntArrayRef strides);

// The strides of empty_like() and clone().
Dims preserved_strides(Strided input);

// The strides that TensorIterator gives the output of shape `sizes`. A scalar is an operand of rank 0.
Dims iterator_strides(IntArrayRef sizes, c10::ArrayRef<Strided> operands);

// Widens `sizes` to broadcast with `other`; false if they do not broadcast.
bool broadcast_into(Dims& sizes, IntArrayRef other);

// Where the dimensions of a view lie in its dense base: view dimension i moves `steps[i]` along base
// dimension `dims[i]` (-1: it moves nowhere), starting at index `offsets`.
struct Placement {
  Dims dims, steps, offsets;
  // When placing fails because view dimension `split_dim` spans several base dimensions, splitting off an
  // inner factor of `split_size` would help.
  int64_t split_dim = -1, split_size = 0;
};
bool place(Strided view, int64_t offset, Strided base, Placement& placement);

// Rewrites a view of a base with dense strides `base.strides` as a view of the same base laid out with
// `physical` strides. False if strides cannot express that.
bool relocate(IntArrayRef sizes, Dims& strides, int64_t& offset, Strided base, IntArrayRef physical);

// Sorts `order`, which lists dimensions from innermost to outermost, as TensorIterator does. `compare(a, b)`
// is positive if a belongs outside b, negative if inside, and zero if nothing says.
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
