// The front: a boxed kernel at the Python dispatch key that stands in for the mode's __torch_dispatch__.
#pragma once

namespace eagerlayout {

// Registers the front for every op that exists and does not have it yet.
void intercept_all_ops();

// Makes each op ask Python for its rule again.
void forget_rules();

} // namespace eagerlayout
