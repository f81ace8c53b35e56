// Splits a region into a key, which holds no size and names its kernel, and the arguments of one launch.
//
// Axes that every operand steps through alike are merged, and then form two groups, x and r, each of which a
// kernel covers with one flat index. eagerlayout/fusion/program.py documents and reads the key.
#pragma once

#include "region.h"

namespace eagerlayout {

class Schedule {
 public:
  enum class Kind { Flat, Tiled, Rows, Columns };

  explicit Schedule(const Region& region);

  Key key;
  // The kernel's parameters, eight bytes each, but for those that launch() appends.
  c10::SmallVector<int64_t, 64> arguments;
  // Where each store's address goes in `arguments`, which holds its offset in bytes until then.
  c10::SmallVector<size_t, 4> store_slots;
  int64_t x_extent = 1, r_extent = 1;

 private:
  // How a load, an index or a store moves along the region's axes.
  struct Operand {
    const AxisStrides* strides;
    int64_t offset;
  };
  // Merged axes, innermost first: the size, and the innermost of the region's axes in it.
  struct Loop {
    int64_t size, axis;
  };
  using Group = c10::SmallVector<Loop, 4>;

  Kind form_groups(const Region& region, c10::ArrayRef<Operand> operands);
  void add_address(const AxisStrides& strides, bool base_aligned);
  void add_scalar(const Number& number, ScalarType type);
  void add_value(const Value& value);

  Group x_, r_;
};

} // namespace eagerlayout
