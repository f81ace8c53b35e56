// Decides what a region stores, and in which layouts.
#include "torch_headers.h"

#include <ranges>

#include "region.h"

namespace eagerlayout {
namespace {

using Op = Value::Op;

} // namespace

int64_t Region::elements_read(const Value& load) const {
  int64_t elements = 1;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    elements *= load.strides[axis] != 0 ? axes[axis].size : 1;
  }
  return elements;
}

void Region::order_axes() {
  // The largest load has the first word, and among equals one in a hidden layout.
  c10::SmallVector<std::pair<int64_t, const Value*>, 16> loads;
  for (const Value& value : values) {
    if (value.op == Op::Load) {
      const int64_t rank = 2 * elements_read(value) + value.node->rearranged;
      const auto smaller =
          std::find_if(loads.begin(), loads.end(), [&](auto& other) { return other.first < rank; });
      loads.insert(smaller, {rank, &value});
    }
  }
  axis_order.resize(axes.size());
  std::iota(axis_order.rbegin(), axis_order.rend(), 0);
  sort_dimensions(axis_order, [&](int64_t a, int64_t b) {
    for (const auto& [rank, load] : loads) {
      const int64_t stride_a = load->strides[a], stride_b = load->strides[b];
      if (stride_a != 0 && stride_b != 0 && stride_a != stride_b) {
        return stride_a > stride_b ? 1 : -1;
      }
    }
    return 0;
  });
}

// Whether the visit moves along any reduced axis, or else along any of the others.
bool Region::moves_along(const Visit& visit, bool reduced_axes) const {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].reduced == reduced_axes && visit.access.dims[axis] >= 0) {
      return true;
    }
  }
  return false;
}

// A reduction with too few results to fill the GPU is split among programs. Only the last of those to finish
// knows the result, so what reads it along the reduced axes needs a kernel of its own.
bool Region::check_split() {
  if (!reduces) {
    return true;
  }
  const int64_t results = extent(false), length = extent(true);
  reduces_rows = axes.empty() || axes[axis_order[0]].reduced;
  split = reduces_rows ? results < limits.split_rows_below && length >= limits.split_row_length
                       : results < limits.split_columns_below && length >= limits.split_column_length;
  if (!split) {
    return true;
  }
  c10::SmallVector<bool, 64> after_reduction;
  for (const Value& value : values) {
    after_reduction.push_back(
        value.op == Op::Reduce || std::any_of(value.inputs.begin(), value.inputs.end(), [&](int input) {
          return after_reduction[input];
        }));
  }
  const auto reads_result_along_reduction = [&](const Visit& visit) {
    return after_reduction[visit.value] && moves_along(visit, true);
  };
  if (std::none_of(visits_.begin(), visits_.end(), reads_result_along_reduction)) {
    return true;
  }
  // The reductions that read no other go first, together where their shapes allow.
  for (const Value& value : values) {
    const auto joins = [&](const Root& other) {
      return other.node.get() != value.node && other.node->sizes == value.node->sizes;
    };
    if (value.op == Op::Reduce && !after_reduction[value.inputs[0]] &&
        std::all_of(prerequisites.begin(), prerequisites.end(), joins)) {
      require(*value.node);
    }
  }
  return false;
}

// Whether the kernel meets each of the node's elements exactly once.
bool Region::covers(const Visit& visit) const {
  const Access& access = visit.access;
  const Dims strides = row_major_strides(visit.node->sizes);
  Dims axis_sizes, axis_strides;
  bool any_reduced = false, all_reduced = true;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool moves = access.dims[axis] >= 0;
    if (moves) {
      axis_sizes.push_back(axes[axis].size);
      axis_strides.push_back(access.steps[axis] * strides[access.dims[axis]]);
    }
    if (axes[axis].reduced) {
      any_reduced |= moves;
      all_reduced &= moves;
    } else if (!moves && !values[visit.value].after_rows) {
      return false;
    }
  }
  return visit.guard < 0 && (all_reduced || !any_reduced) &&
      c10::multiply_integers(axis_sizes) == visit.node->numel && is_dense(axis_sizes, axis_strides);
}

Dims Region::natural_strides(const Node& node, const Access& access) const {
  Dims order;
  for (int64_t axis : axis_order) {
    if (access.dims[axis] >= 0 && access.steps[axis] == 1) {
      order.push_back(access.dims[axis]);
    }
  }
  for (size_t dim = node.sizes.size(); dim-- > 0;) {
    if (node.sizes[dim] == 1) {
      order.push_back(dim);
    }
  }
  return dense_strides(node.sizes, order);
}

bool Region::is_stored(const Node* node) const {
  return std::ranges::any_of(
      stores, [&](const Store& store) { return store.node.get() == node && !store.destination; });
}

int Region::readers_of(const Node& node) const {
  size_t readers = 0;
  for (const Node* reader : computed) {
    readers += std::ranges::count(reader->inputs, &node, &NodePtr::get);
  }
  return readers;
}

c10::SmallVector<const Node*, 32> Region::survivors() const {
  c10::SmallVector<const Node*, 32> found;
  for (Node* node : computed) {
    if (!is_stored(node) && node->owners != readers_of(*node)) {
      found.push_back(node);
    }
  }
  for (size_t next = 0; next < found.size(); ++next) {
    for (const NodePtr& input : found[next]->inputs) {
      if (!is_stored(input.get()) && !contains(found, input.get())) {
        found.push_back(input.get());
      }
    }
  }
  return found;
}

void Region::store(const Visit& visit) {
  NodePtr owner = NodePtr(visit.node);
  stores.push_back({std::move(owner), visit.value, visit.access, natural_strides(*visit.node, visit.access)});
}

// A value that stays pending, such as a saved softmax, is cheap to recompute only if its reductions are
// stored. The last go first, since they may hide earlier ones.
void Region::store_reductions_still_needed() {
  for (const Visit& visit : std::views::reverse(visits_)) {
    if (visit.node->kind == Node::Kind::Reduction && std::ssize(stores) < limits.kernel_operands &&
        covers(visit) && contains(survivors(), visit.node)) {
      store(visit);
    }
  }
}

// Besides the roots, stores each value that something else still needs, if recomputing it would read more
// than the value itself.
void Region::choose_stores(const Demand& demand) {
  // A value's sources are the buffers it is computed from: a bit each, which indexes `source_bytes`.
  c10::SmallVector<std::pair<const Node*, int64_t>, 32> source_bytes;
  const auto source = [&](const Node* node, int64_t bytes) {
    const auto found =
        std::find_if(source_bytes.begin(), source_bytes.end(), [&](auto& s) { return s.first == node; });
    const size_t bit = found - source_bytes.begin();
    if (found == source_bytes.end()) {
      source_bytes.emplace_back(node, bytes);
    }
    return uint64_t{1} << bit % 64;
  };

  for (const Visit& visit : visits_) {
    if (!visit.node->is_buffer() && !contains(computed, visit.node)) {
      computed.push_back(visit.node);
    }
  }
  for (size_t i = 0; i < demand.roots.size(); ++i) {
    const Root& root = demand.roots[i];
    if (root.destination || !is_stored(root.node.get())) {
      Dims strides = root.destination ? Dims(root.destination->strides())
          : root.strides              ? *root.strides
                                      : natural_strides(*root.node, root_access_);
      stores.push_back(
          {root.node,
           root_values_[i],
           root_access_,
           std::move(strides),
           root.destination,
           static_cast<int>(i)});
    }
  }
  for (const Visit& companion : companions_) {
    if (!is_stored(companion.node)) {
      store(companion);
    }
  }
  const auto is_root = [&](const Node* node) {
    return std::any_of(
        demand.roots.begin(), demand.roots.end(), [&](auto& root) { return root.node.get() == node; });
  };

  c10::SmallVector<uint64_t, 64> sources;
  uint64_t read_anyway = 0;
  const auto trace_sources = [&](size_t count) {
    while (sources.size() < count) {
      const Value& value = values[sources.size()];
      uint64_t bits = 0;
      if (value.op == Op::Load) {
        const int64_t elements = std::min(elements_read(value), value.node->numel);
        bits = source(value.node, elements * c10::elementSize(value.node->dtype));
      }
      for (int input : value.inputs) {
        bits |= sources[input];
      }
      sources.push_back(bits);
    }
  };
  if (!demand.read_again.empty()) {
    trace_sources(values.size());
    for (const Visit& visit : visits_) {
      read_anyway |= contains(demand.read_again, visit.node) ? sources[visit.value] : 0;
    }
    sources.clear();
  }
  for (const Visit& visit : visits_) {
    Node& node = *visit.node;
    trace_sources(visit.value + 1);
    if (node.is_buffer() || node.inputs.empty() || is_root(&node) || is_stored(&node)) {
      continue;
    }
    const int64_t other_users = node.owners - readers_of(node);
    if (other_users <= (node.times_computed == 0 && contains(demand.arguments, &node) ? 1 : 0) ||
        (node.kind == Node::Kind::View && locate(node))) {
      continue;
    }
    int64_t traffic = 0;
    for (size_t bit = 0; bit < source_bytes.size(); ++bit) {
      traffic += (sources[visit.value] & ~read_anyway) >> bit % 64 & 1 ? source_bytes[bit].second : 0;
    }
    // Per-channel and per-row operands weigh a little, but not enough to tip the balance.
    const bool outweighed = 4 * traffic > 5 * node.bytes();
    const bool expands = 5 * traffic < 4 * node.bytes();
    const bool repeated = node.times_computed >= (expands ? kFreeExpansions : kFreeRecomputations);
    const bool wanted = (demand.store_live && node.cells > 0) || outweighed || repeated;
    if (wanted && static_cast<int64_t>(stores.size()) < limits.kernel_operands && covers(visit)) {
      store(visit);
      sources[visit.value] = source(&node, node.bytes());
    }
  }
  if (std::ranges::none_of(stores, &Store::destination)) {
    store_reductions_still_needed();
  }
}

} // namespace eagerlayout
