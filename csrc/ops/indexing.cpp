#include "ops/indexing.h"

#include "device/streams.h"
#include "eval/evaluate.h"
#include "eval/library_call.h"
#include "tensor/operands.h"

namespace eagerlayout {

bool is_in_range(const at::Tensor& indices, int64_t low, int64_t high, int64_t ignored) {
  const CleanDispatch dispatch;
  at::Tensor distinct = to_tensor(read_visible(indices));
  for (int64_t dim = 0; dim < distinct.dim(); ++dim) {
    distinct = distinct.stride(dim) == 0 ? distinct.narrow(dim, 0, 1) : distinct;
  }
  distinct = distinct.to(at::kLong).contiguous();
  return std::ranges::all_of(
      std::span(distinct.const_data_ptr<int64_t>(), distinct.numel()),
      [=](int64_t index) { return (index >= low && index < high) || index == ignored; });
}

void assert_on_device(const NodePtr& condition, const char* message, const Policy& policy) {
  const QueueScope on_queue(condition->lane);
  const auto check = [message](Tensors holds) {
    at::_assert_async(holds[0], message);
    return PreparedCall::Values();
  };
  const Operand holds = read_node_as(condition, {}, policy);
  // The CPU's kernel, which tests reach, raises the error itself.
  if (!condition->device.is_cuda() ||
      !OwnCall{{reinterpret_cast<int64_t>(message)}, holds, check}.queue(condition->device, policy)) {
    Queue::of(condition->device).issue(LibraryCall{[&] { check(to_tensor(holds)); }});
  }
}

void scatter_add(const at::Tensor& target, int dim, NodePtr index, NodePtr source, const Policy& policy) {
  Operand destination = write_visible(target, policy);
  if (!destination) {
    destination = destination_for(target, policy);
  }
  evaluate({.roots = Root{std::move(source), std::nullopt, &destination, std::move(index), dim}}, policy);
}

} // namespace eagerlayout
