// The other functions of eagerlayout/ir/scalar.py. Most are calls to Sleef, which is inside libtorch.
//
// Those that activations spend their time in are inline for float32: a call would spill every register.
// Their polynomials are minimax fits, and each result is within 2 units in the last place.
#pragma once

#include "functions.h"

#if defined(__AVX512F__)
#define SLEEF_F32(name, accuracy) Sleef_##name##f16_##accuracy##avx512f
#define SLEEF_F64(name, accuracy) Sleef_##name##d8_##accuracy##avx512f
#elif defined(__AVX2__)
#define SLEEF_F32(name, accuracy) Sleef_##name##f8_##accuracy##avx2
#define SLEEF_F64(name, accuracy) Sleef_##name##d4_##accuracy##avx2
#endif

#ifdef SLEEF_F32
using Floats = Vector<f32, kRegisterBytes / 4>;
using FewerDoubles = Vector<f64, kRegisterBytes / 8>;
#define LIBRARY_FUNCTION(name, accuracy, ...)                                                 \
  extern "C" Floats SLEEF_F32(name, accuracy)(Floats __VA_OPT__(, Floats));                   \
  extern "C" FewerDoubles SLEEF_F64(name, accuracy)(FewerDoubles __VA_OPT__(, FewerDoubles)); \
  template <class V>                                                                          \
  static INLINE V name(V x __VA_OPT__(, V __VA_ARGS__)) {                                     \
    if constexpr (sizeof(V) < kRegisterBytes) {                                               \
      return LANE_BY_LANE(name, x[lane] __VA_OPT__(, __VA_ARGS__[lane]));                     \
    } else if constexpr (sizeof(Element<V>) == 4) {                                           \
      return SLEEF_F32(name, accuracy)(x __VA_OPT__(, __VA_ARGS__));                          \
    } else {                                                                                  \
      return SLEEF_F64(name, accuracy)(x __VA_OPT__(, __VA_ARGS__));                          \
    }                                                                                         \
  }
#else
#define LIBRARY_FUNCTION(name, accuracy, ...)                           \
  template <class V>                                                    \
  static INLINE V name(V x __VA_OPT__(, V __VA_ARGS__)) {               \
    return LANE_BY_LANE(name, x[lane] __VA_OPT__(, __VA_ARGS__[lane])); \
  }
#endif

namespace library {

LIBRARY_FUNCTION(pow, u10, y)
LIBRARY_FUNCTION(exp, u10)
LIBRARY_FUNCTION(exp2, u10)
LIBRARY_FUNCTION(expm1, u10)
LIBRARY_FUNCTION(log, u10)
LIBRARY_FUNCTION(log2, u10)
LIBRARY_FUNCTION(log10, u10)
LIBRARY_FUNCTION(log1p, u10)
LIBRARY_FUNCTION(sin, u10)
LIBRARY_FUNCTION(cos, u10)
LIBRARY_FUNCTION(tan, u10)
LIBRARY_FUNCTION(asin, u10)
LIBRARY_FUNCTION(acos, u10)
LIBRARY_FUNCTION(atan, u10)
LIBRARY_FUNCTION(sinh, u10)
LIBRARY_FUNCTION(cosh, u10)
LIBRARY_FUNCTION(tanh, u10)
LIBRARY_FUNCTION(erf, u10)
LIBRARY_FUNCTION(erfc, u15)

} // namespace library

// The highest power's coefficient comes first.
template <class V, class... Coefficients>
static INLINE V polynomial(V x, f32 first, Coefficients... rest) {
  V value = splat(first);
  ((value = fma(value, x, splat<f32>(rest))), ...);
  return value;
}

// Adding this to a small float32 rounds it to a whole number, which it leaves in the low bits.
constexpr f32 kWhole = 0x1.8p23f;

// `x` times two to the power of a whole number n, which comes as `shifted = n + kWhole`.
template <class V>
static INLINE V scale(V x, V shifted) {
#if defined(__AVX512F__)
  asm("vscalefps %1, %0, %0" : "+v"(x) : "v"(shifted - kWhole));
  return x;
#else
  // The power may be out of range by itself, so it is applied in two halves.
  const Bits<V> power = Bits<V>(shifted) - Bits<V>(splat(kWhole)), half = power >> 1;
  return x * V((half + 127) << 23) * V((power - half + 127) << 23);
#endif
}

// Keeps a NaN.
template <class V>
static INLINE V at_most(V x, f32 limit) {
#if defined(__AVX2__)
  asm("vminps %0, %1, %0" : "+v"(x) : "v"(splat(limit)));
  return x;
#else
  return x > limit ? splat(limit) : x;
#endif
}

// For `x` between -104 and 89, beyond which the result is zero or infinite.
template <class V>
static INLINE V exp_in_range(V x) {
  // x = n log(2) + r.
  const V shifted = fma(x, splat(1.44269504f), splat(kWhole)), n = shifted - kWhole;
  const V r = fma(n, splat(2.1219444005e-4f), fma(n, splat(-0.693359375f), x));
  return scale(
      polynomial(r, 0.00138145743f, 0.00836873986f, 0.041668389f, 0.166665211f, 0.49999994f, 1.f, 1.f),
      shifted);
}

template <class V>
static INLINE V exp(V x) {
  // Arithmetic that underflows is slow, and a masked softmax would be full of it.
  const Bools vanishes = x < -104.f;
  return vanishes ? V{} : exp_in_range(vanishes ? V{} : at_most(x, 89));
}

template <class V>
static INLINE V tanh(V x) {
  const V size = abs(x), square = x * x;
  const V rest =
      polynomial(square, -0.0057049091f, 0.0206390209f, -0.0537396967f, 0.133314416f, -0.333332807f);
  return with_sign_of(
      x,
      size < 0.625f ? fma(rest, size * square, size) : 1 - 2 / (exp_in_range(at_most(size + size, 20)) + 1));
}

template <class V>
static INLINE V erf(V x) {
  const V size = at_most(abs(x), 4);
  const V near = polynomial(
      x * x, -0.000599933148f, 0.00499481568f, -0.0267677102f, 0.112818457f, -0.376124978f, 0.128379151f);
  const V far = polynomial(
      size,
      -1.15214598e-05f,
      0.000325644331f,
      -0.0036537298f,
      0.0237852745f,
      -0.106263064f,
      -0.635135949f,
      -0.128652155f);
  return with_sign_of(x, size < 0.92f ? fma(near, size, size) : 1 - exp_in_range(fma(far, size, -size)));
}

// Within 3e-7 of erf, as the one in eager's GELU is, in half the instructions. The first fit is of
// log2(erfc).
template <class V>
static INLINE V coarse_erf(V x) {
  const V size = at_most(abs(x), 4);
  const V slope = polynomial(
      size,
      0.00010022115f,
      -0.000461574644f,
      -0.00230223127f,
      0.0294525046f,
      -0.14896366f,
      -0.918328643f,
      -1.62791371f);
  const V shifted = fma(size, slope, splat(kWhole)), rest = fma(size, slope, kWhole - shifted);
  const V power =
      polynomial(rest, 0.00132647355f, 0.00967151765f, 0.0555073395f, 0.240222424f, 0.693147004f, 1.f);
  return with_sign_of(x, 1 - scale(power, shifted));
}
