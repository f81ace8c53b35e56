// The part of the graph that one kernel computes.
//
// A kernel loops over axes. Walking down from the roots, views and broadcasts turn into the way each axis
// moves through each node, until every buffer has a stride for every axis. Sizes are concrete here;
// schedule.h then drops them from the kernel's key.
#pragma once

#include "force.h"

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
struct Value {
  enum class Op { Load, Index, Constant, Apply, Reduce, Within, Select, SumOfRows };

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

class Region {
 public:
  // With all the companions that share an input with the roots, or with none if they do not fit one kernel.
  static Region of(const Demand& demand);

  AxisStrides address_strides(const Access& access, IntArrayRef strides) const;
  // The product of the reduced axes, or of the others.
  int64_t extent(bool reduced) const;

  // Whether the kernel leaves the node a buffer.
  bool is_stored(const Node* node) const;
  // How many of the computed nodes hold it.
  int readers_of(const Node& node) const;
  // The computed nodes that outlive the kernel without being stored, and all that they then hold.
  c10::SmallVector<const Node*, 32> survivors() const;

  const c10::Device device;
  c10::SmallVector<Axis, kMaxAxes> axes;
  // Each after its inputs.
  c10::SmallVector<Value, 48> values;
  // The roots come first.
  c10::SmallVector<Store, 6> stores;
  // The pending nodes that the kernel evaluates.
  c10::SmallVector<Node*, 32> computed;
  // The axes as the loads lie in memory, innermost first.
  Dims axis_order;
  bool reduces = false;
  // Whether a reduced axis is the innermost.
  bool reduces_rows = false;
  // Whether several programs share each reduction.
  bool split = false;

  // If any, there is no kernel yet: these must be stored first.
  c10::SmallVector<Root, 2> prerequisites;
  // Storing other nodes first would not help.
  bool unplannable = false;

 private:
  // A node as one access sees it.
  struct Visit {
    Node* node;
    Access access;
    int guard;
    int value;
  };
  // Returned in place of a value when the walk must stop: to start again with finer axes, or for
  // prerequisites.
  static constexpr int kStop = -1;

  explicit Region(const Demand& demand);
  bool walk(const Demand& demand);
  int visit(Node& node, const Access& access, int guard);
  bool stays_inside(const Node& node, const Access& access) const;
  std::optional<Access>
  place_axes(const AxisStrides& strides, int64_t offset, Strided dense, Placement& placement) const;
  int visit_view(Node& node, const Access& access, int guard);
  int visit_pointwise(Node& node, const Access& access, int guard);
  int visit_reduction(Node& node, const Access& access, int guard);
  bool deal_free_axes(Node& reduction, Access& access);
  int visit_concat(Node& node, const Access& access, int guard);
  int add(Value value);
  int add_load(Node& buffer, const AxisStrides& strides, int64_t offset, int guard);
  int require(Node& node, std::optional<Dims> strides = std::nullopt);
  bool split_axis(size_t axis, int64_t inner);
  void shrink(const Demand& demand);

  void order_axes();
  bool check_split();
  void choose_stores(const Demand& demand);
  void store(const Visit& visit);
  void store_reductions_still_needed();
  bool covers(const Visit& visit) const;
  bool moves_along(const Visit& visit, bool reduced_axes) const;
  Dims natural_strides(const Node& node, const Access& access) const;
  int64_t elements_read(const Value& load) const;

  bool visit_companions(const Demand& demand);
  const Access* shared_access(const Node& node, int levels) const;
  const Access* shared_access_under(const Node& reduction, const Access& kept) const;
  std::optional<Access> access_to(Node& companion) const;
  bool suits_companions() const;
  bool suits_sums_of_rows() const;

  Access root_access_;
  c10::SmallVector<Visit, 48> visits_;
  c10::SmallVector<int, 4> root_values_;
  // Those that this walk has met. Only while there are any may it sum rows.
  c10::SmallVector<Visit, 4> companions_;
  int loads_ = 0;
  bool too_large_ = false;
  // Whether any walk has met a companion, and so may have changed the axes for it.
  bool accompanied_ = false;
};

// Replaces the buffer that holds a node by one with `strides`, if it has others.
void lay_out(Node& node, IntArrayRef strides, const Policy& policy);

} // namespace eagerlayout
