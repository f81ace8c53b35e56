// The functions of eagerlayout/ir/scalar.py that round exactly. The three divisions are for integers.
#pragma once

#include "vectors.h"

template <class V>
static INLINE V constant(f64 value) {
  return splat(Element<V>(value));
}

template <class V>
static INLINE V abs(V x) {
  if constexpr (kIsFloat<Element<V>>) {
    return V(Bits<V>(x) & ~Bits<V>(-V{}));
  } else {
    return x < 0 ? -x : x;
  }
}

// `size` must be positive.
template <class V>
static INLINE V with_sign_of(V x, V size) {
  return V(Bits<V>(size) | (Bits<V>(x) & Bits<V>(-V{})));
}

// A tie goes to `a`, so that a clamp keeps the sign of a zero.
template <class V>
static INLINE V maximum(V a, V b) {
  return b != b ? b : a < b ? b : a;
}

template <class V>
static INLINE V minimum(V a, V b) {
  return b != b ? b : b < a ? b : a;
}

template <class V>
static INLINE V fmod(V a, V b) {
  return a % b;
}

// Whether truncating a quotient that left `rest` gave one more than the floor.
template <class V>
static INLINE Bits<V> rounded_up(V rest, V divisor) {
  return (rest != 0) & ((rest < 0) ^ (divisor < 0));
}

template <class V>
static INLINE V remainder(V a, V b) {
  const V rest = a % b;
  return rounded_up(rest, b) ? rest + b : rest;
}

template <class V>
static INLINE V floor_divide(V a, V b) {
  const V quotient = a / b;
  return rounded_up(a - quotient * b, b) ? quotient - 1 : quotient;
}

template <class V>
static INLINE V rint(V x) {
  // From here up, every number is whole.
  const V whole = constant<V>(sizeof(Element<V>) == 4 ? 0x1p23 : 0x1p52);
  return abs(x) < whole ? with_sign_of(x, abs(x) + whole - whole) : x;
}

template <class V>
static INLINE V floor(V x) {
  const V nearest = rint(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
static INLINE V ceil(V x) {
  return -floor(-x);
}

template <class V>
static INLINE V trunc(V x) {
  return with_sign_of(x, floor(abs(x)));
}

// Calls the C library's function for each lane.
#define LANE_BY_LANE(name, ...)                      \
  with_lanes([&]<int... lane> {                      \
    if constexpr (sizeof(Element<V>) == 4) {         \
      return V{__builtin_##name##f(__VA_ARGS__)...}; \
    } else {                                         \
      return V{__builtin_##name(__VA_ARGS__)...};    \
    }                                                \
  })

// Without the instruction it rounds twice, as ATen then does.
template <class V>
static INLINE V fma(V a, V b, V c) {
#if defined(__FMA__)
  if constexpr (sizeof(Element<V>) == 4) {
    asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
  } else {
    asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
  }
  return a;
#elif defined(__FP_FAST_FMA)
  return LANE_BY_LANE(fma, a[lane], b[lane], c[lane]);
#else
  return a * b + c;
#endif
}

template <class V>
static INLINE V sqrt(V x) {
#if defined(__AVX2__)
  if constexpr (sizeof(Element<V>) == 4) {
    asm("vsqrtps %0, %0" : "+v"(x));
  } else {
    asm("vsqrtpd %0, %0" : "+v"(x));
  }
  return x;
#else
  return LANE_BY_LANE(sqrt, x[lane]);
#endif
}

template <class V>
static INLINE V rsqrt(V x) {
  return 1 / sqrt(x);
}
