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

// Returns false, with nothing done, if no lowering applies. While reporting, it then sets `call.why_unfused`.
bool run_lowerings(const Call& call, const Rule& rule);

} // namespace eagerlayout
