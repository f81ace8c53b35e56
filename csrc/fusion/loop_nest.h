// Splits a region into a key, which holds no size and names its kernel, and the arguments of one launch.
//
// Axes that every operand steps through alike are merged, and then form two groups, x and r, each of which a
// kernel covers with one flat index. eagerlayout/fusion/program.py documents and reads the key.
#pragma once

#include "base/key_map.h"
#include "device/kernel.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

// What is added to an argument at each launch: one of a node's scalars as `type`, or for -1 its address.
struct Binding {
  Node* node;
  int scalar;
  ScalarType type;
  size_t position;
};

class LoopNest {
 public:
  explicit LoopNest(const KernelGraph& kernel);

  Key key;
  // All but those that launch() appends, with no address and no scalar in them.
  Arguments arguments;
  c10::SmallVector<Binding, 24> bindings;
  // Where each store's address goes in `arguments`.
  c10::SmallVector<size_t, 6> store_positions;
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

  KernelKind form_groups(const KernelGraph& kernel, c10::ArrayRef<Operand> operands);
  void add_address(const AxisStrides& strides, bool base_aligned);
  void add_scalar(Node& node, int scalar, ScalarType type);
  void add_instruction(const Instruction& instruction);

  Group x_, r_;
};

} // namespace eagerlayout
