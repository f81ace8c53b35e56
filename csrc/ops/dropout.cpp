#include "ops/dropout.h"

#include "base/tensors.h"
#include "device/generator.h"
#include "device/streams.h"

namespace eagerlayout {
namespace {

// Runs the same kernel as `native_dropout`, but for the type of its mask.
PreparedCall::Values dropout(const at::Tensor& input, double probability, const at::Generator& generator) {
  auto [output, mask] = at::_fused_dropout(input, 1 - probability, generator);
  return {std::move(output), make_tensor(mask.storage(), at::kBool, {mask.sizes(), mask.strides()}, 0)};
}

} // namespace

std::optional<CallResults> queue_dropout(const Operand& input, double probability, const Policy& policy) {
  const c10::Device device = input.storage.device();
  const auto draw = [probability, generator = private_generator(device)](Tensors tensors) {
    return dropout(tensors[0], probability, generator);
  };
  return OwnCall{{std::bit_cast<int64_t>(probability)}, input, draw}.queue(device, policy, Seeded::Yes);
}

Operand dropout_mask(const at::Tensor& like, double probability, const Policy& policy) {
  const c10::Device device = like.device();
  const auto blank = [sizes = Dims(like.sizes()), strides = Dims(like.strides()), options = like.options()] {
    return at::empty_strided(sizes, strides, options);
  };
  if (device.is_cuda()) {
    Key key{std::bit_cast<int64_t>(probability), static_cast<int64_t>(like.scalar_type())};
    key.append(like.sizes().begin(), like.sizes().end());
    key.append(like.strides().begin(), like.strides().end());
    const auto draw = [=, generator = private_generator(device)](Tensors) {
      return PreparedCall::Values{dropout(blank(), probability, generator)[1]};
    };
    if (auto results = OwnCall{std::move(key), {}, draw}.queue(device, policy, Seeded::Yes)) {
      return std::move((*results)[0].buffer);
    }
  }
  const QueueScope on_queue(device);
  return private_operand(Queue::of(device).issue(LibraryCall{[&] {
    return std::get<1>(at::native_dropout(blank(), probability, true));
  }}));
}

} // namespace eagerlayout
