#include "ops/views.h"

#include "tensor/lazy_tensor.h"

namespace eagerlayout {

void run_view(const Call& call) {
  if (!call.any_lazy) {
    return call.redispatch();
  }
  const at::Tensor base = std::move(call.argument(0)).toTensor();
  call.argument(0) = metadata_only(base);
  call.redispatch();
  replace_results(call, [&](const at::Tensor& view) { return make_alias(base, view); });
}

} // namespace eagerlayout
