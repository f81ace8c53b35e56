#include "dispatch/fast_paths.h"

#include <ATen/core/PythonFallbackKernel.h>

#include "base/calls.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/kernel.h"
#include "device/streams.h"
#include "device/write_hook.h"
#include "dispatch/casts.h"
#include "dispatch/composites.h"
#include "dispatch/lazy_views.h"
#include "dispatch/skip.h"
#include "dispatch/unfused.h"
#include "ir/loans.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKey kEntryKey = DispatchKey::PythonTLSSnapshot;

// When a call may skip the interceptor, which would only pass it on, and run wholly as stock eager.
enum class Bypass {
  Never,
  // For a view, which reads and writes no data.
  IfPlain,
  // For an op that neither prefers a layout nor takes a device, and has no lowering. Its input, unlike its
  // weights, must be too small for the policy to defer ops on the result. With grad, the interceptor must
  // make the result cheap_to_save().
  IfSmallInputOnCpuWithoutGrad,
  // For such an op with a lowering, all of whose tensors must be that small.
  IfSmallOnCpuWithoutGrad,
  // For a factory. The interceptor must see what is allocated on any other stream.
  IfOnDefaultStream,
};

template <Bypass bypass, class Argument>
bool allows(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return !argument || !argument->defined() || allows<bypass>(*argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Device>>) {
    static_assert(bypass == Bypass::IfOnDefaultStream);
    const std::optional<c10::Device> gpu = argument ? gpu_in_use(*argument) : std::nullopt;
    return !gpu || on_default_stream(*gpu);
  } else if constexpr (!std::is_same_v<Argument, at::Tensor>) {
    static_assert(!std::is_convertible_v<Argument, at::ITensorListRef>);
    return true;
  } else if constexpr (bypass == Bypass::IfPlain) {
    return is_ordinary(argument) && !has_lazy_storage(argument);
  } else {
    const c10::Storage& storage = argument.unsafeGetTensorImpl()->unsafe_storage();
    return argument.is_cpu() && allows<Bypass::IfPlain>(argument) &&
        !(argument.requires_grad() && c10::GradMode::is_enabled()) && storage &&
        !may_be_armed(*storage.unsafeGetStorageImpl());
  }
}

template <class Argument>
int64_t elements_in(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return argument.numel();
  }
  return 0;
}

template <Bypass bypass, class Op, class... Arguments>
bool mode_allows(const Arguments&... arguments) {
  const Policy* policy = only_our_mode();
  if (!policy || process.verifying) {
    return false;
  }
  if constexpr (bypass == Bypass::IfSmallOnCpuWithoutGrad) {
    // The interceptor treats such a call in the same way, and reports it.
    return !process.reporting && !policy->defers(c10::kCPU, std::max({elements_in(arguments)...}));
  }
  if constexpr (bypass == Bypass::IfSmallInputOnCpuWithoutGrad) {
    constexpr size_t input = std::is_same_v<Op, at::_ops::addmm> ? 1 : 0;
    return !policy->defers(c10::kCPU, std::get<input>(std::tie(arguments...)).numel());
  }
  return true;
}

// The ops that commonly cast their arguments, under autocast or for a `dtype` argument.
template <class Op>
constexpr bool kCastsItsArguments = kIsOneOf<
    Op,
    at::_ops::linear,
    at::_ops::addmm,
    at::_ops::conv1d,
    at::_ops::conv2d,
    at::_ops::conv3d,
    at::_ops::layer_norm,
    at::_ops::group_norm,
    at::_ops::softmax_int,
    at::_ops::log_softmax_int,
    at::_ops::scaled_dot_product_attention>;

// Ops whose autograd kernel only passes the call on, unless an argument is differentiated. They must be among
// `_CALLED_BELOW_AUTOGRAD` in eagerlayout/ops/replaced.py.
template <class Op>
constexpr bool kMaySkipAutograd = kIsOneOf<
    Op,
    at::_ops::convolution,
    at::_ops::convolution_backward,
    at::_ops::native_batch_norm,
    at::_ops::native_batch_norm_backward,
    at::_ops::native_layer_norm,
    at::_ops::native_layer_norm_backward,
    at::_ops::mm,
    at::_ops::addmm,
    at::_ops::add_Tensor,
    at::_ops::mul_Tensor>;

template <class Argument>
bool needs_autograd(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument && argument->defined() && is_differentiated(*argument);
  } else if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return !argument.defined() || is_differentiated(argument);
  }
  return false;
}

template <Bypass bypass, class Op, class Signature = typename Op::schema>
struct UnboxedEntry;

template <Bypass bypass, class Op, class Result, class... Arguments>
struct UnboxedEntry<bypass, Op, Result(Arguments...)> {
  template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kernel>
  static Result call_boxed(DispatchKeySet keys, Arguments... arguments) {
    return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(
        c10::BoxedKernel::makeFromFunction<kernel>(),
        handle_of<Op>(),
        keys,
        std::forward<Arguments>(arguments)...);
  }

  static Result call(DispatchKeySet keys, Arguments... arguments) {
    keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kEntryKey);
    if (C10_UNLIKELY(process.any_skips) && is_skipped(handle_of<Op>())) {
      return call_boxed<&run_skipped>(keys, std::forward<Arguments>(arguments)...);
    }
    if constexpr (bypass != Bypass::Never) {
      if ((allows<bypass>(arguments) && ...) && mode_allows<bypass, Op>(arguments...)) {
        if constexpr (bypass == Bypass::IfOnDefaultStream) {
          end_finished_loans();
        }
        if constexpr (bypass == Bypass::IfSmallInputOnCpuWithoutGrad) {
          if (C10_UNLIKELY(process.reporting)) {
            return call_boxed<&bypass_and_report>(keys, std::forward<Arguments>(arguments)...);
          }
        }
        const ModeOff off;
        return Op::redispatch(keys.remove(DispatchKey::Python), std::forward<Arguments>(arguments)...);
      }
    }
    if constexpr (requires { intercept(Op{}, keys, arguments...); }) {
      if (MaybeTensor result = intercept(Op{}, keys, arguments...)) {
        return std::move(*result);
      }
    }
    const at::impl::MaybeSetTLSOnEntryGuard snapshot;
    if constexpr (kMaySkipAutograd<Op>) {
      if (keys.has_any(c10::autograd_dispatch_keyset) && autograd_is_next(keys) &&
          !(needs_autograd(arguments) || ...) && shortcut_policy()) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        return Op::redispatch(
            keys & c10::after_ADInplaceOrView_keyset, std::forward<Arguments>(arguments)...);
      }
    }
    if constexpr (kCastsItsArguments<Op>) {
      if (c10::GradMode::is_enabled()) {
        const uint64_t first = at::sequence_number::peek();
        Result result = Op::redispatch(keys, std::forward<Arguments>(arguments)...);
        absorb_casts(result, first);
        return result;
      }
    }
    return Op::redispatch(keys, std::forward<Arguments>(arguments)...);
  }
};

template <Bypass bypass, class Op>
void add(torch::Library& library) {
  using Kernel = UnboxedEntry<bypass, Op>;
  const c10::OperatorHandle& op = handle_of<Op>();
  if (!op.hasKernelForDispatchKey(kEntryKey)) {
    library.impl(c10::toString(op.operator_name()).c_str(), TORCH_FN(Kernel::call));
  }
}

template <Bypass bypass, class... Ops>
void add_all(torch::Library& library) {
  (add<bypass, Ops>(library), ...);
}

} // namespace

void register_fast_paths() {
  using namespace at::_ops;
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kEntryKey, __FILE__, __LINE__);
  constexpr Bypass never = Bypass::Never, as_view = Bypass::IfPlain;
  constexpr Bypass if_small = Bypass::IfSmallOnCpuWithoutGrad,
                   if_small_input = Bypass::IfSmallInputOnCpuWithoutGrad;
  add_all<never, conv1d, conv2d, conv3d, convolution, convolution_backward, cudnn_batch_norm, cat>(*library);
  add_all<never, batch_norm, _batch_norm_impl_index, native_batch_norm, native_batch_norm_backward>(*library);
  add_all<never, to_dtype, to_dtype_layout, _to_copy, ones_like, at::_ops::clone>(*library);
  add_all<never, index_put, group_norm, softmax_int, scaled_dot_product_attention>(*library);
  add_all<never, cumprod_backward, linalg_eigvals, linalg_eigvalsh, linalg_svdvals>(*library);
  add_all<Bypass::IfOnDefaultStream, empty_memory_format>(*library);
  add_all<as_view, detach, t, transpose_int, permute, view, _unsafe_view, _reshape_alias>(*library);
  add_all<as_view, expand, slice_Tensor, select_int, unsqueeze, squeeze_dim, split_Tensor>(*library);
  add_all<if_small_input, reshape, narrow, linear, matmul, mm, addmm, bmm>(*library);
  add_all<if_small, layer_norm, native_layer_norm, native_layer_norm_backward>(*library);
  add_all<if_small, add_Tensor, add__Tensor, mul_Tensor, mul__Tensor, sum_dim_IntList, mean_dim, dropout>(
      *library);
  add_all<if_small, cross_entropy_loss, log_softmax_int, _log_softmax, _log_softmax_backward_data>(*library);
  add_all<if_small, nll_loss_nd, nll_loss, nll_loss_forward, nll_loss_backward>(*library);
  add_all<if_small, relu, relu_, threshold_backward, hardtanh_, hardtanh_backward, gelu, gelu_backward>(
      *library);
  add_all<if_small, at::_ops::silu, silu_, silu_backward, at::_ops::sigmoid, at::_ops::tanh>(*library);
  add_all<if_small, sub_Tensor, div_Tensor, pow_Tensor_Scalar, at::_ops::rsqrt, at::_ops::neg>(*library);
}

} // namespace eagerlayout
