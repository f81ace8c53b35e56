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

// Philox4x32-10. Each 32-bit word is held in an int64, and products wrap around.
std::array<at::Tensor, 4> philox(std::array<at::Tensor, 4> counter, const at::Tensor& seed) {
  constexpr int64_t kWord = 0xFFFFFFFF, kMultipliers[] = {0xD2511F53, 0xCD9E8D57},
                    kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  const at::Tensor keys[] = {seed & kWord, seed.bitwise_right_shift(32) & kWord};
  for (int64_t round = 0; round < 10; ++round) {
    const at::Tensor first = (counter[0] & kWord) * kMultipliers[0];
    const at::Tensor second = (counter[2] & kWord) * kMultipliers[1];
    counter = {
        second.bitwise_right_shift(32) ^ counter[1] ^ (keys[0] + round * kKeySteps[0]),
        second,
        first.bitwise_right_shift(32) ^ counter[3] ^ (keys[1] + round * kKeySteps[1]),
        first};
  }
  return {counter[0] & kWord, counter[1] & kWord, counter[2] & kWord, counter[3] & kWord};
}

// `dropout_mask` for a CUDA graph, where each replay's seed and first offset are in the GPU's memory. ATen's
// kernel cannot be given those, so this follows `dropout_keeps` in eagerlayout/codegen/triton/rt.py.
at::Tensor dropout_mask_in_graph(
    const at::Tensor& positions,
    const at::Tensor& seed,
    const at::Tensor& start,
    int64_t skipped,
    double keep,
    int64_t vector,
    int64_t threads) {
  constexpr int64_t kValuesPerDraw = 4;
  const int64_t draws_per_load = vector / kValuesPerDraw;
  const at::Tensor draw = at::arange(positions.numel() / kValuesPerDraw, positions.options());
  const at::Tensor load = draw.floor_divide(draws_per_load), thread = load % threads;
  const at::Tensor counter = (start + skipped).floor_divide(kValuesPerDraw) +
      load.floor_divide(threads) * draws_per_load + draw % draws_per_load;
  const at::Tensor bits =
      at::stack(philox({counter, counter.bitwise_right_shift(32), thread, at::zeros_like(thread)}, seed), 1);
  return bits.view(-1).to(at::kFloat).mul_(0x1p-32).add_(0x1p-33) < static_cast<float>(keep);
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
