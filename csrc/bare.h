// A generated convolution with no bias and no tail, or one of its gradients, as training needs them.
#pragma once

#include "layer.h"

namespace eagerlayout {

// `image` is the input, or for the input's gradient the output's. `other` is the weight as the layer wants
// it, or for the weight's gradient the output's. Images are channels-last, and so is the result. That is
// undefined if the backend must make it. Needs the Lock.
at::Tensor run_bare(
    const Layer& layer,
    Layer::Result result,
    const at::Tensor& image,
    const at::Tensor& other,
    const Policy& policy);

} // namespace eagerlayout
