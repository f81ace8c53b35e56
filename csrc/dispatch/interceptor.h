// The interceptor: a boxed kernel at the Python dispatch key that does the work of the mode's
// __torch_dispatch__ in C++. It finds each op's rule, and passes the call to a handler in ops/.
#pragma once

namespace eagerlayout {

// Registers the interceptor for every existing op that has no kernel at the Python key yet.
void intercept_all_ops();

// Makes each op ask Python for its rule again.
void forget_rules();

} // namespace eagerlayout
