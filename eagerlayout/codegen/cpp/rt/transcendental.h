// The other functions of eagerlayout/ir/scalar.py. Most are calls to Sleef, which is inside libtorch.
//
// The three that activations spend their time in are inline for float32: a call would spill every register.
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

template <class V>
static INLINE V exp(V x) {
  // Beyond these bounds the result is zero or infinite. Arithmetic that underflows is slow, so it is avoided.
  const Bools vanishes = x < -104.f;
  x = vanishes ? V{} : x > 89.f ? splat(89.f) : x;
  // x = n log(2) + r. Adding `whole` leaves n in the low bits.
  const V whole = splat(0x1.8p23f), shifted = fma(x, splat(1.44269504f), whole), n = shifted - whole;
  const V r = fma(n, splat(2.1219444005e-4f), fma(n, splat(-0.693359375f), x));
  const V rest = polynomial(r, 0.00138145743f, 0.00836873986f, 0.041668389f, 0.166665211f, 0.49999994f);
  // Two to the n may be out of range by itself, so it is applied in two halves.
  const Bits<V> power = Bits<V>(shifted) - Bits<V>(whole), half = power >> 1;
  const V result = (fma(rest, r * r, r) + 1) * V((half + 127) << 23) * V((power - half + 127) << 23);
  return vanishes ? V{} : result;
}

template <class V>
static INLINE V tanh(V x) {
  const V size = abs(x), square = x * x;
  const V rest =
      polynomial(square, -0.0057049091f, 0.0206390209f, -0.0537396967f, 0.133314416f, -0.333332807f);
  return with_sign_of(x, size < 0.625f ? fma(rest, size * square, size) : 1 - 2 / (exp(size + size) + 1));
}

template <class V>
static INLINE V erf(V x) {
  const V size = abs(x) > 4.f ? splat(4.f) : abs(x);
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
  return with_sign_of(x, size < 0.92f ? fma(near, size, size) : 1 - exp(fma(far, size, -size)));
}
