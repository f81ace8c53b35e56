// The instructions, loads and stores of one fused kernel.
//
// A kernel loops over axes. Views and broadcasts have become the way in which each axis moves through each
// node, so every load and store has a stride for every axis. Sizes are concrete here; loop_nest.h then drops
// them from the kernel's key.
#pragma once

#include "fusion/demand.h"

namespace eagerlayout {

// A value is stored at its third computation, however cheap: chains that long cost arithmetic too.
constexpr int kFreeRecomputations = 2;

// One that is larger than the reads it would spare waits for its fifth: storing it adds traffic and memory.
constexpr int kFreeExpansions = 4;

constexpr size_t kMaxAxes = 10;
using AxisStrides = std::array<int64_t, kMaxAxes>;

struct Axis {
  int64_t size;
  bool reduced;
};

// Axis a moves `steps[a]` along the node's dimension `dims[a]`, or nowhere if that is -1. Under a guard the
// index may leave the node, where the guard is false.
struct Access {
  Access() {
    dims.fill(-1);
  }
  bool operator==(const Access&) const = default;

  std::array<int8_t, kMaxAxes> dims;
  AxisStrides steps{};
  std::array<int64_t, kMaxRank> offsets{};
};

// One instruction. The opcodes are those of eagerlayout/fusion/program.py.
struct Instruction {
  enum class Op { Load, Iota, Constant, Apply, Reduce, Within, Select, SumOfRows };

  Op op;
  // Null for what a concatenation adds: an Index, a Within and all but the last Select.
  Node* node = nullptr;
  // Apply, Reduce, SumOfRows: the operands. Within: an Index. Select: a Within and the two choices.
  c10::SmallVector<int, 3> inputs = {};
  // The Within that must hold for a Load to be made or for this Within to hold, or -1.
  int guard = -1;
  // Load, Index: the address, in elements.
  AxisStrides strides{};
  int64_t offset = 0;
  // Within: low <= index < high.
  int64_t low = 0, high = 0;
  // Whether it is, or reads, a SumOfRows: a sum along the axes that the region does not reduce.
  bool after_rows = false;
};

struct Store {
  NodePtr node;
  int value;
  Access access;
  // The node's strides in memory.
  Dims strides;
  const at::Tensor* destination = nullptr;
  // Which of the demand's roots it is, if any.
  int root = -1;
};

// A node as one access sees it, and the instruction that computes it there.
struct Visit {
  Node* node;
  Access access;
  int guard;
  int value;
};

struct KernelGraph {
  AxisStrides address_strides(const Access& access, IntArrayRef strides) const;
  // The product of the reduced axes, or of the others.
  int64_t extent(bool reduced) const;
  int64_t elements_read(const Instruction& load) const;
  // Whether the visit moves along any reduced axis, or else along any of the others.
  bool moves_along(const Visit& visit, bool reduced_axes) const;
  // Whether the kernel meets each of the node's elements exactly once, and so could store it.
  bool covers(const Visit& visit) const;
  // The dense strides that a store of the node would write in the order of the loops.
  Dims natural_strides(const Node& node, const Access& access) const;

  // Whether the kernel leaves the node a buffer.
  bool is_stored(const Node* node) const;
  // How many edges lead to the node from nodes that the kernel computes.
  int readers_of(const Node& node) const;
  // The computed nodes that outlive the kernel without being stored, and all that they then hold.
  c10::SmallVector<const Node*, 32> survivors() const;

  // Set by RegionBuilder.
  c10::SmallVector<Axis, kMaxAxes> axes;
  bool reduces = false;
  // Each after its inputs.
  c10::SmallVector<Instruction, 48> instructions;
  c10::SmallVector<Visit, 48> visits;
  Access root_access;
  c10::SmallVector<int, 4> root_values;
  // The siblings that the kernel computes. Only if there are any may it sum rows.
  c10::SmallVector<Visit, 4> siblings;

  // Set by order_loops(). The axes as the loads lie in memory, innermost first.
  Dims axis_order;
  // Whether a reduced axis is the innermost.
  bool reduces_rows = false;
  // Whether several thread blocks share each reduction.
  bool split = false;

  // Set by choose_stores(). The roots come first.
  c10::SmallVector<Store, 6> stores;
  // The pending nodes that the kernel evaluates.
  c10::SmallVector<Node*, 32> computed;
};

// The outcome of planning a demand: a kernel, or the values that must be stored before there can be one.
struct Region {
  // Meaningless if there are prerequisites.
  KernelGraph kernel;
  c10::SmallVector<Root, 2> prerequisites;
  // Storing other nodes first would not help, so ATen must compute the roots.
  bool unplannable = false;
  // Whether a sibling was tried, and so may have changed the axes.
  bool met_siblings = false;
};

} // namespace eagerlayout
