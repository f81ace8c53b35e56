#include "fusion/stores.h"

#include <ranges>

#include "base/limits.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

// A GPU reads about this many bytes in the time that it takes to draw one value.
constexpr int64_t kBytesPerRandomValue = 4;

void store(KernelGraph& kernel, const Visit& visit) {
  NodePtr owner = NodePtr(visit.node);
  kernel.stores.push_back(
      {std::move(owner), visit.instruction, visit.access, kernel.natural_strides(*visit.node, visit.access)});
}

// A value that stays pending, such as a softmax saved for backward, is cheap to recompute only if its
// reductions are stored. Later reductions go first, since storing them may make earlier ones unnecessary.
void store_reductions_still_needed(KernelGraph& kernel) {
  for (const Visit& visit : std::views::reverse(kernel.visits)) {
    if (visit.node->kind == Node::Kind::Reduction && std::ssize(kernel.stores) < limits.kernel_operands &&
        kernel.covers(visit) && contains(kernel.survivors(), visit.node)) {
      store(kernel, visit);
    }
  }
}

} // namespace

void choose_stores(KernelGraph& kernel, const Demand& demand) {
  // An instruction's sources are the loads that recomputing it would make, each named by an instruction. They
  // form a bit mask, whose bits index `source_bytes`.
  c10::SmallVector<std::pair<size_t, int64_t>, 32> source_bytes;
  const auto source = [&](size_t instruction, int64_t bytes) {
    const auto found = std::ranges::find(source_bytes, instruction, &std::pair<size_t, int64_t>::first);
    const size_t bit = found - source_bytes.begin();
    if (found == source_bytes.end()) {
      source_bytes.emplace_back(instruction, bytes);
    }
    return uint64_t{1} << bit % 64;
  };

  for (const Visit& visit : kernel.visits) {
    if (!visit.node->is_buffer() && !contains(kernel.computed, visit.node)) {
      kernel.computed.push_back(visit.node);
    }
  }
  kernel.performs_pending_writes = demand.are_pending_writes;
  for (size_t i = 0; i < demand.roots.size(); ++i) {
    const Root& root = demand.roots[i];
    if (root.destination || !kernel.is_stored(root.node.get())) {
      Dims strides = root.destination ? root.destination->strides
          : root.strides              ? *root.strides
                                      : kernel.natural_strides(*root.node, kernel.root_access);
      kernel.stores.push_back(
          {root.node,
           kernel.root_instructions[i],
           kernel.root_access,
           std::move(strides),
           root.destination,
           static_cast<int>(i)});
      if (root.index) {
        Store& scatter = kernel.stores.back();
        scatter.index = kernel.scatter_index;
        scatter.index_stride = std::exchange(scatter.strides[root.dim], 0);
      }
    }
  }
  for (const Visit& sibling : kernel.siblings) {
    if (!kernel.is_stored(sibling.node)) {
      store(kernel, sibling);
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
      const Instruction& instruction = kernel.instructions[sources.size()];
      uint64_t bits = 0;
      if (instruction.op == Op::Load) {
        // A gather that stays pending keeps its whole table from changing.
        const Node& buffer = *instruction.node;
        const int64_t elements = instruction.inputs.empty()
            ? std::min(kernel.elements_read(instruction), buffer.numel)
            : buffer.numel;
        bits = source(sources.size(), elements * c10::elementSize(buffer.dtype));
      } else if (instruction.op == Op::Apply && instruction.node->has_role(Primitive::Role::Random)) {
        bits = source(sources.size(), kBytesPerRandomValue * instruction.node->numel);
      }
      for (int input : instruction.inputs) {
        bits |= sources[input];
      }
      sources.push_back(bits);
    }
  };
  if (!demand.read_again.empty()) {
    trace_sources(kernel.instructions.size());
    for (const Visit& visit : kernel.visits) {
      read_anyway |= contains(demand.read_again, visit.node) ? sources[visit.instruction] : 0;
    }
    sources.clear();
  }
  for (const Visit& visit : kernel.visits) {
    Node& node = *visit.node;
    trace_sources(visit.instruction + 1);
    if (node.is_buffer() || node.inputs.empty() || is_root(&node) || kernel.is_stored(&node) ||
        (kernel.piecewise && kernel.piecewise->node == &node)) {
      continue;
    }
    const int64_t other_users = node.uses - kernel.readers_of(node);
    if (other_users <= (node.times_computed == 0 && contains(demand.arguments, &node) ? 1 : 0) ||
        (node.kind == Node::Kind::View && locate(node))) {
      continue;
    }
    int64_t traffic = 0;
    for (size_t bit = 0; bit < source_bytes.size(); ++bit) {
      traffic += (sources[visit.instruction] & ~read_anyway) >> bit % 64 & 1 ? source_bytes[bit].second : 0;
    }
    // The margins keep small per-channel and per-row operands from tipping the decision.
    const bool outweighed = 4 * traffic > 5 * node.bytes();
    const bool expands = 5 * traffic < 4 * node.bytes();
    const bool repeated = node.times_computed >= (expands ? kFreeExpansions : kFreeRecomputations);
    const bool wanted = (demand.store_live && node.holders > 0) || outweighed || repeated;
    if (wanted && static_cast<int64_t>(kernel.stores.size()) < limits.kernel_operands &&
        kernel.covers(visit)) {
      store(kernel, visit);
      sources[visit.instruction] = source(visit.instruction, node.bytes());
    }
  }
  if (std::ranges::none_of(kernel.stores, &Store::destination)) {
    store_reductions_still_needed(kernel);
  }
}

} // namespace eagerlayout
