// Splits a region into a key, which holds no size and names its kernel, and the arguments of one launch.
//
// Axes that every operand steps through alike are merged, and then form two groups, x and r, each of which a
// kernel covers with one flat index. eagerlayout/fusion/program.py documents and reads the key.
#pragma once

#include "key_map.h"
#include "region.h"

namespace eagerlayout {

// Addresses that are multiples of this allow the widest loads.
constexpr int64_t kVectorBytes = 16;

// A kernel's parameters, eight bytes each.
using Arguments = c10::SmallVector<int64_t, 96>;

struct Extents {
  int64_t x = 1, r = 1;
};

// What is added to an argument at each launch: one of a node's scalars as `type`, or for -1 its address.
struct Binding {
  Node* node;
  int scalar;
  ScalarType type;
  size_t slot;
};

class Schedule {
 public:
  // The first word of a plan's key. The last two are for layer.h and batch.h.
  enum class Kind { Flat, Tiled, Rows, Columns, Convolution, Batch };

  explicit Schedule(const Region& region);

  Key key;
  // All but those that launch() appends, with no address and no scalar in them.
  Arguments arguments;
  c10::SmallVector<Binding, 24> bindings;
  // Where each store's address goes in `arguments`.
  c10::SmallVector<size_t, 6> store_slots;
  Extents extents;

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
  void add_scalar(Node& node, int scalar, ScalarType type);
  void add_value(const Value& value);

  Group x_, r_;
};

} // namespace eagerlayout
