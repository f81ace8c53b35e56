// The vector types, which are the compiler's own, and conversions that round as ATen's do.
//
// Every value in a kernel is a vector of kLanes elements. A float16 or bfloat16 value is carried as the
// float32 that it equals. The kernel defines WIDEST_BYTES, the size of the elements that fill a register.
#pragma once

#define INLINE inline __attribute__((always_inline))

using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using f32 = float;
using f64 = double;

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif
constexpr int kLanes = kRegisterBytes / WIDEST_BYTES;

template <class T, int count>
struct VectorOf {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};
template <class T, int count = kLanes>
using Vector = typename VectorOf<T, count>::type;

template <class T>
T by_value(T);
template <class V>
using Element = decltype(by_value(V{}[0]));
// The signed integers of the same size, which is what a comparison gives.
template <class V>
using Bits = decltype(V{} < V{});
template <class T>
constexpr bool kIsFloat = T(0.5) != T(0);

// -1 for true and 0 for false.
using Bools = Vector<i32>;
// A set of lanes, one bit for each.
using Lanes = u32;
constexpr Lanes kAllLanes = (1u << kLanes) - 1;

template <class T, int count = kLanes>
static INLINE Vector<T, count> splat(T value) {
  return value - Vector<T, count>{};
}

// A pack of the lanes' numbers, for `function.operator()<0, 1, ...>()`.
template <int... lanes, class Function>
static INLINE auto with_lanes(Function function) {
  if constexpr (sizeof...(lanes) == kLanes) {
    return function.template operator()<lanes...>();
  } else {
    return with_lanes<lanes..., sizeof...(lanes)>(function);
  }
}

template <class T>
static INLINE Vector<T> iota(i64 start, i64 stride) {
  return T(start) + T(stride) * with_lanes([]<int... lanes> { return Vector<T>{lanes...}; });
}

// Compilers convert lane by lane unless a step at most halves or doubles the width.
template <class To, class V>
static INLINE Vector<To> convert(V value) {
  using From = Element<V>;
#if defined(__AVX2__)
  // GCC takes several instructions for each of these, which half precision needs at each load and store.
  if constexpr (
      __is_same(From, u16) && !kIsFloat<To> && sizeof(Vector<To>) == 2 * sizeof(V) && sizeof(V) >= 16) {
    Vector<To> wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(value));
    return wide;
  }
#endif
#if defined(__AVX512F__)
  if constexpr (__is_same(From, u32) && __is_same(To, u16)) {
    Vector<To> narrow;
    asm("vpmovdw %1, %0" : "=v"(narrow) : "v"(value));
    return narrow;
  }
#endif
  if constexpr ((sizeof(From) == 1 && sizeof(To) > 2) || (sizeof(From) == 4 && sizeof(To) == 1)) {
    return convert<To>(__builtin_convertvector(value, Vector<i16>));
  } else if constexpr (
      (sizeof(From) == 2 && (sizeof(To) > 4 || kIsFloat<To>)) || (sizeof(From) == 8 && sizeof(To) < 4)) {
    return convert<To>(__builtin_convertvector(value, Vector<i32>));
  } else {
    return __builtin_convertvector(value, Vector<To>);
  }
}

template <class V>
static INLINE V where(Bools condition, V chosen, V otherwise) {
  return convert<Element<Bits<V>>>(condition) ? chosen : otherwise;
}

static INLINE Bools as_bools(Lanes lanes) {
  return (with_lanes([]<int... each> { return Bools{1 << each...}; }) & i32(lanes)) != 0;
}

// All of them if `count` is larger.
static INLINE Lanes first_lanes(i64 count) {
  return count < kLanes ? (1u << count) - 1 : kAllLanes;
}

// The lanes in which `low <= index + lane * stride < high`.
static INLINE Lanes within(i64 index, i64 stride, i64 low, i64 high) {
  const i64 last = index + (kLanes - 1) * stride;
  if (low <= index && last < high) {
    return kAllLanes;
  }
  if (last < low || high <= index) {
    return 0;
  }
  const auto below = [&](i64 bound) {
    return bound <= index ? 0 : first_lanes((bound - index - 1) / stride + 1);
  };
  return below(high) & ~below(low);
}

// Half precision.

template <class V>
static INLINE V round_bf16(V value) {
  const auto bits = Vector<u32>(value);
  return V((value != value ? splat<u32>(0x7fc00000) : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

template <class V>
static INLINE V round_fp16(V value) {
  const auto sign = Vector<u32>(value) & 0x80000000;
  const V size = V(Vector<u32>(value) ^ sign);
  // Adding a power of two that is 13 bits larger drops the bits that float16 lacks.
  const V large = V(Vector<u32>(size < 0x1p-14f ? splat(0x1p-14f) : size) & 0x7f800000) * 0x1p13f;
  return V(Vector<u32>(size >= 65520.f ? splat(__builtin_inff()) : size + large - large) | sign);
}
