// Looks up, by the structure of a call's arguments, the recipes that Python wrote for it.
#pragma once

#include "ops/lowering_vm.h"
#include "ops/rule.h"

namespace eagerlayout {

struct Decision {
  // Tried in order, until one's guards hold.
  std::vector<Lowering> lowerings;
  // Why there are none.
  std::string reason;
};

// False if no recipe applies, in which case nothing has happened.
bool run_lowerings(const Call& call, const Rule& rule);

} // namespace eagerlayout
