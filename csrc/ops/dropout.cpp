#include "ops/dropout.h"

#include "base/tensors.h"
#include "device/generator.h"
#include "device/kernel.h"

namespace eagerlayout {
namespace {

// Runs the same kernel as `native_dropout`, but for the type of its mask.
PreparedCall::Values dropout(const at::Tensor& input, double probability, const at::Generator& generator) {
  auto [output, mask] = at::_fused_dropout(input, 1 - probability, generator);
  return {std::move(output), make_tensor(mask.storage(), at::kBool, {mask.sizes(), mask.strides()}, 0)};
}

// The ATen form of the primitive in eagerlayout/ops/dropout.py. It reads only the number of `positions`.
at::Tensor
dropout_mask(const at::Tensor& positions, int64_t seed, int64_t offset, double keep, int64_t vector) {
  at::Generator generator = at::detail::getCUDAHooks().getNewGenerator(positions.device().index());
  generator.set_current_seed(seed);
  generator.set_offset(offset);
  const ScalarType dtype = vector * sizeof(float) == kVectorBytes ? at::kFloat : at::kHalf;
  const at::Tensor mask = std::get<1>(
      at::_fused_dropout(at::empty(positions.sizes(), positions.options().dtype(dtype)), keep, generator));
  return mask.view(at::kBool);
}

// ATen takes no seed from the GPU's memory, but a capture waits for its kernels.
at::Tensor dropout_mask_in_graph(const at::Tensor&) {
  TORCH_CHECK(
      false, "eagerlayout: dropout's kernel did not compile. Capture the graph with skip=\"dropout\".");
}

} // namespace

std::optional<CallResults> queue_dropout(const Operand& input, double probability, const Policy& policy) {
  const c10::Device device = input.storage.device();
  const auto draw = [probability, generator = private_generator(device)](Tensors tensors) {
    return dropout(tensors[0], probability, generator);
  };
  return OwnCall{{std::bit_cast<int64_t>(probability)}, input, draw}.queue(device, policy, Seeded::Yes);
}

TORCH_LIBRARY_FRAGMENT(eagerlayout, library) {
  library.def("dropout_mask", &dropout_mask);
  library.def("dropout_mask_in_graph", &dropout_mask_in_graph);
}

} // namespace eagerlayout
