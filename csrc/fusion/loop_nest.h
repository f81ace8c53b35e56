// Turns a KernelGraph into a key for the kernel cache, which holds no exact sizes, and the arguments of one
// launch.
//
// Adjacent axes are coalesced where every operand allows it, as in TensorIterator. The resulting loops form
// two groups, x and r, each of which a kernel covers with one flat index. r is the reduced loops, or the
// second dimension of a tile. eagerlayout/ir/program.py documents and decodes the key.
#pragma once

#include "base/key_map.h"
#include "base/target.h"
#include "device/kernel.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

// A number that is added to the argument at `position` at each launch: the node's scalar of index `scalar`,
// as `type`, or the node's address if `scalar` is -1.
struct Binding {
  Node* node;
  int scalar;
  ScalarType type;
  size_t position;
};

class LoopNest {
 public:
  LoopNest(const KernelGraph& kernel, const Tiling& tiling);

  Key key;
  // The arguments, except those that launch() appends. Addresses and scalars are filled in at each launch.
  Arguments arguments;
  c10::SmallVector<Binding, 24> bindings;
  // Where each store's address is added in `arguments`.
  c10::SmallVector<size_t, 6> store_positions;
  Extents extents;

 private:
  // The strides of a Load, an Iota or a store along the kernel's axes.
  struct Walk {
    const AxisStrides* strides;
    int64_t offset;
  };
  // Coalesced axes: their total size, and the innermost of them.
  struct Loop {
    int64_t size, axis;
  };
  // Innermost loop first.
  using Group = c10::SmallVector<Loop, 4>;

  KernelKind form_groups(const KernelGraph& kernel, c10::ArrayRef<Walk> operands);
  void add_address(
      const AxisStrides& strides,
      bool base_aligned,
      Pairing pairing,
      c10::ArrayRef<int> indices = {},
      IntArrayRef index_strides = {});
  void add_scalar(Node& node, int scalar, ScalarType type);
  void add_instruction(const Instruction& instruction);

  const Tiling& tiling_;
  Group x_, r_;
};

} // namespace eagerlayout
