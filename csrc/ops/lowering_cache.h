// Caches the lowerings that Python traced for an op, by the structure of its arguments: their dtypes, ranks
// and options, but not their sizes.
#pragma once

#include "ops/lowering_vm.h"
#include "ops/rule.h"

namespace eagerlayout {

struct Decision {
  // Tried in order, until one's guards hold.
  std::vector<Lowering> lowerings;
  // The guards of the paths that decline, each ending in one that always fails. Only reports run them.
  std::vector<Lowering> refusals;
};

// Sets the key of the call's decision. Returns false for arguments that no lowering takes.
bool describe_structure(const Call& call, const Rule& rule, Key& key);

// Traces the op's lowerings for the call, and caches them under `key`. Call it without the Lock.
void decide(const Call& call, const Rule& rule, IntArrayRef key);

// Runs the first lowering that applies, as Lowering::run() does. The decision is taken by value, since
// another thread may empty the cache while this one is paused.
bool run_decision(
    std::shared_ptr<const Decision> decision,
    const Call& call,
    const Policy& policy,
    c10::SmallVectorImpl<at::Tensor>& results);

// Returns false, with nothing done, if no lowering applies. While reporting, it then sets `call.why_unfused`.
bool run_lowerings(const Call& call, const Rule& rule);

} // namespace eagerlayout
