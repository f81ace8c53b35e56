#include "torch_headers.h"

#include "bare.h"
#include "plan.h"
#include "streams.h"

namespace eagerlayout {
namespace {

using Result = Layer::Result;

int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<int64_t>(tensor.const_data_ptr());
}

bool has_kernel_for(const Layer& layer, Result result) {
  return layer.is_generated() &&
      (layer.call.groups > 1 || result == Result::Output ||
       (result == Result::InputGradient && layer.call.is_matmul()));
}

} // namespace

at::Tensor run_bare(
    const Layer& layer,
    Result result,
    const at::Tensor& image,
    const at::Tensor& other,
    const Policy& policy) {
  if (!has_kernel_for(layer, result) || (address_of(image) | address_of(other)) % kVectorBytes != 0) {
    return {};
  }
  const c10::Device device = image.device();
  OnDefaultStream stream(device);
  const Kernel* kernel = kernel_of(find_plan(layer.key(result, false), device, policy), policy);
  if (!kernel) {
    return {};
  }
  const IntArrayRef windows = result == Result::InputGradient ? layer.image : layer.call.output_sizes;
  const int64_t channels = windows[1], positions = layer.positions(windows);
  const bool sums = result == Result::WeightGradient;
  const IntArrayRef sizes = sums ? layer.weight : windows;
  const int64_t bytes = c10::multiply_integers(sizes) * image.itemsize();
  const c10::Storage output = allocate_storage(bytes, device);
  const auto start = reinterpret_cast<int64_t>(output.data());
  Arguments arguments =
      sums ? Arguments{channels, positions, start} : Arguments{positions, channels, start, channels};
  arguments.append(
      {address_of(image),
       image.size(1),
       address_of(other),
       image.size(2),
       image.size(3),
       windows[2],
       windows[3]});
  // Each tile of channels is shared by programs that take a column of taps each, or else a tile of positions.
  const int64_t programs = sums
      ? divide_up(channels, kernel->x_block) * layer.weight[3]
      : divide_up(channels, kernel->r_block) * divide_up(positions, kernel->x_block);
  launch(*kernel, {.x = programs * kernel->x_block, .r = positions}, arguments, device);
  if (reporting) {
    report("fusion", kernel->name, bytes);
  }
  return make_tensor(output, layer.dtype, {sizes, channels_last_strides(sizes)}, 0);
}

} // namespace eagerlayout
