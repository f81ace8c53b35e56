// The instructions, loads and stores of one fused kernel.
//
// A kernel loops over axes. Views and broadcasts are not instructions: they only change how the axes index
// each node, so every load and store has a stride for every axis. Sizes are concrete here; loop_nest.h then
// drops them from the kernel's key.
#pragma once

#include "fusion/demand.h"

namespace eagerlayout {

// A value is computed at most this often without being stored. The next kernel stores it even if that saves
// no memory traffic, since recomputing also costs arithmetic.
constexpr int kFreeRecomputations = 2;

// The same limit for a value that is larger than its inputs, such as an upcast. Storing it adds both traffic
// and memory.
constexpr int kFreeExpansions = 4;

// A kernel computes every piece of a concatenation for every element. So one with more pieces than this is
// read piecewise instead: the kernel is launched once for each piece, on that piece's part of its loops.
constexpr size_t kMaxSelectedPieces = 4;

constexpr size_t kMaxAxes = 10;
using AxisStrides = std::array<int64_t, kMaxAxes>;

struct Axis {
  int64_t size;
  bool reduced;
};

// How the kernel's axes index a node. The index starts at `offsets`. One step along axis a is `steps[a]`
// along the node's dimension `dims[a]`, or no move if that is -1. In a piece of a concatenation, the index
// may be out of bounds wherever the piece's guard is false.
//
// Under a gather, the index along a dimension d also moves by `index_steps[d]` times the value of the
// instruction `indices[d]`. The axes that stand for such a dimension have steps of zero.
struct Access {
  Access() {
    dims.fill(-1);
    indices.fill(-1);
  }
  bool operator==(const Access&) const = default;
  bool is_indirect() const {
    return std::ranges::any_of(indices, [](int index) { return index >= 0; });
  }

  std::array<int8_t, kMaxAxes> dims;
  AxisStrides steps{};
  std::array<int64_t, kMaxRank> offsets{};
  std::array<int16_t, kMaxRank> indices;
  std::array<int64_t, kMaxRank> index_steps{};
};

// How a Load or an Iota departs from its strides, in a kernel over pairs of elements (pairs.h).
enum class Pairing {
  None,
  // The offset that the strides give, modulo two: for two values that are the same in every pair.
  Remainder,
  // That offset, halved: for one value for each pair.
  Quotient,
  // Both elements are loaded, and one stands for the pair: for `x[..., ::2]` and `x[..., 1::2]`.
  First,
  Second,
};

// One instruction of a kernel, which others refer to by its index. The opcodes must match those in
// eagerlayout/ir/program.py.
//
// Apply is a pointwise primitive. Reduce runs over the reduced axes, and SumOfRows over the others. A
// concatenation becomes an Iota for the index, a Within (a range test) as the guard of each piece, and
// Selects.
struct Instruction {
  enum class Op { Load, Iota, Constant, Apply, Reduce, Within, Select, SumOfRows };

  Op op;
  // The node that the instruction computes or loads. Null for the Iota, Within and Select of a concatenation.
  Node* node = nullptr;
  // Apply, Reduce, SumOfRows: the operands. Within: an Iota. Select: a Within and the two choices. Load: the
  // indices of the gathers above it.
  c10::SmallVector<int, 3> inputs = {};
  // The Within that masks this Load or the operand of this Reduce, or that must also hold for this Within to
  // hold. -1 if there is none.
  int guard = -1;
  // Load: the address, in elements. Iota: the value, by the same formula.
  AxisStrides strides{};
  int64_t offset = 0;
  Pairing pairing = Pairing::None;
  // Load: what each of its indices is multiplied by, and added to the address.
  c10::SmallVector<int64_t, 2> index_strides = {};
  // Load: `strides`, as if each index counted up along its axes.
  AxisStrides layout{};
  // Within: low <= index < high.
  int64_t low = 0, high = 0;
  // Whether the instruction is a SumOfRows or depends on one.
  bool after_rows = false;
};

struct Store {
  NodePtr node;
  int instruction;
  Access access;
  // The node's strides in memory.
  Dims strides;
  const Operand* destination = nullptr;
  // The node's index among the demand's roots, or -1.
  int root = -1;
  // For a scatter: the instruction of its index, and what that is multiplied by. The store is an atomic add.
  int index = -1;
  int64_t index_stride = 0;
  // In elements. Only a piece's launch starts anywhere but at zero.
  int64_t offset = 0;
};

// A node under one access and guard, and the instruction that computes it there. A node that the kernel
// indexes in several ways has several visits.
struct Visit {
  Node* node;
  Access access;
  int guard;
  int instruction;
};

struct KernelGraph {
  AxisStrides address_strides(const Access& access, IntArrayRef strides) const;
  // A Load of the elements at `location`.
  Instruction load_from(const Location& location, const Access& access, int guard) const;
  // The product of the sizes of the reduced axes, or of the other axes.
  int64_t extent(bool reduced) const;
  int64_t elements_read(const Instruction& load) const;
  // Whether the visit's index depends on any reduced axis or, if `reduced_axes` is false, on any other axis.
  bool moves_along(const Visit& visit, bool reduced_axes) const;
  // Whether the kernel computes each of the node's elements exactly once, and so could store the node.
  bool covers(const Visit& visit) const;
  // The dense strides that follow the order of the loops, so that a store of the node is coalesced.
  Dims natural_strides(const Node& node, const Access& access) const;

  // Whether the kernel turns the node into a buffer. A write to a destination does so only if it was pending.
  bool is_stored(const Node* node) const;
  // How many edges lead to the node from nodes that the kernel computes.
  int readers_of(const Node& node) const;
  // The nodes that the kernel computes but leaves pending for other uses, and the nodes that those keep
  // alive.
  c10::SmallVector<const Node*, 32> survivors() const;
  // The kernel's launch for one of the pieces of `piecewise`, which starts at index `start` of its axis.
  KernelGraph for_piece(Node& piece, int64_t start) const;

  // Set by RegionBuilder.
  c10::SmallVector<Axis, kMaxAxes> axes;
  bool reduces = false;
  // In topological order.
  c10::SmallVector<Instruction, 48> instructions;
  c10::SmallVector<Visit, 48> visits;
  Access root_access;
  c10::SmallVector<int, 4> root_instructions;
  // The instruction of a scattered root's index, or -1.
  int scatter_index = -1;
  // The concatenation that is read piecewise, if any, and the axis along its pieces. Its instruction is a
  // Load.
  std::optional<Visit> piecewise;
  size_t piecewise_axis = 0;
  // The siblings that the kernel computes. A kernel with no siblings has no SumOfRows.
  c10::SmallVector<Visit, 4> siblings;

  // Set by order_loops(). The axes in the memory order of the loads, innermost first.
  Dims axis_order;
  // Whether a reduced axis is the innermost.
  bool reduces_rows = false;
  // Whether several thread blocks share each reduction.
  bool split = false;

  // Set by choose_stores(). The roots come first.
  c10::SmallVector<Store, 6> stores;
  bool performs_pending_writes = false;
  // The pending nodes that the kernel evaluates.
  c10::SmallVector<Node*, 32> computed;
};

// A region is the part of the graph that one kernel computes. Planning it yields either the kernel, or
// prerequisites: values that must be stored before the kernel can be planned.
struct Region {
  // Meaningless if there are prerequisites.
  KernelGraph kernel;
  c10::SmallVector<Root, 2> prerequisites;
  // Set if storing other nodes first would not help, so that ATen must compute the roots.
  bool unplannable = false;
  // Whether a sibling was tried, and so may have changed the axes.
  bool met_siblings = false;
};

} // namespace eagerlayout
