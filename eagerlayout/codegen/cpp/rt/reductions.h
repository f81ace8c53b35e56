// Accumulators. If `kAlong`, the lanes lie along the reduction, and a result is the same in every lane.
// Otherwise each lane has a reduction of its own.
//
// The `lanes` that `add` is given must be the first few, and at least one.
//
// Floats are added in more precision than they have, so a result hardly depends on the order of its terms.
#pragma once

#include "functions.h"

template <class V>
struct Halves {
  Vector<Element<V>, sizeof(V) / sizeof(Element<V>) / 2> low, high;
};

template <class To, class From>
static INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class Combine>
static INLINE Element<V> across_lanes(V vector, Combine combine) {
  if constexpr (sizeof(V) == sizeof(Element<V>)) {
    return vector[0];
  } else {
    const auto [low, high] = bit_cast<Halves<V>>(vector);
    return across_lanes(combine(low, high), combine);
  }
}

template <class V>
static INLINE Element<V> sum_of_lanes(V vector) {
  return across_lanes(vector, [](auto a, auto b) { return a + b; });
}

// A float64 for each lane. Compilers keep a vector that is larger than a register in memory, hence the
// halves.
struct Doubles {
  using Half = Vector<f64, kLanes / 2>;

  Doubles() = default;
  INLINE Doubles(Half low, Half high) : low(low), high(high) {}
  INLINE Doubles(f64 value) : low(value - Half{}), high(low) {}
  template <class V>
  static INLINE Doubles of(V vector) {
    const auto [low, high] = bit_cast<Halves<V>>(vector);
    return {widen(low), widen(high)};
  }
  template <class V>
  static INLINE Half widen(V vector) {
#if defined(__AVX2__)
    // GCC would convert a quarter at a time.
    if constexpr (sizeof(Element<V>) == 4 && sizeof(V) >= 16) {
      Half wide;
      asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(vector));
      return wide;
    }
#endif
    return __builtin_convertvector(vector, Half);
  }

  // Zero in the other lanes.
  INLINE Doubles only(Lanes lanes) const {
    if (__builtin_expect(lanes == kAllLanes, true)) {
      return *this;
    }
    const Doubles kept = of(convert<f32>(as_bools(lanes)));
    return {kept.low != 0 ? low : Half{}, kept.high != 0 ? high : Half{}};
  }

#define EACH_HALF(symbol)                                       \
  friend INLINE Doubles operator symbol(Doubles a, Doubles b) { \
    return {a.low symbol b.low, a.high symbol b.high};          \
  }
  EACH_HALF(+)
  EACH_HALF(-)
  EACH_HALF(*)
  EACH_HALF(/)
#undef EACH_HALF

  Half low, high;
};

template <class T>
static INLINE Vector<T> narrow(Doubles value) {
  using Half = Vector<T, kLanes / 2>;
  return bit_cast<Vector<T>>(
      Halves<Vector<T>>{__builtin_convertvector(value.low, Half), __builtin_convertvector(value.high, Half)});
}

template <class T>
static INLINE Vector<T> narrow(f64 value) {
  return splat(T(value));
}

// Adds up float64 values that came from `T`. For float64 itself it also keeps the rounding errors.
template <class T, bool kAlong>
struct Terms {
  INLINE void add(Doubles term) {
    const Doubles next = sum + term;
    if constexpr (sizeof(T) == 8) {
      const Doubles added = next - sum;
      error[0] = error[0] + ((sum - (next - added)) + (term - added));
    }
    sum = next;
  }
  INLINE Doubles by_lane() const {
    if constexpr (sizeof(T) == 8) {
      // Once the sum is infinite, its error is NaN.
      const auto [low, high] = error[0];
      return sum + Doubles(low == low ? low : Doubles::Half{}, high == high ? high : Doubles::Half{});
    }
    return sum;
  }
  INLINE auto total() const {
    const Doubles lanes = by_lane();
    if constexpr (kAlong) {
      return sum_of_lanes(lanes.low + lanes.high);
    } else {
      return lanes;
    }
  }

  Doubles sum{}, error[sizeof(T) == 8]{};
};

template <class T, bool kAlong, bool = kIsFloat<T>>
struct Sum {
  INLINE void add(Vector<T> value, Lanes lanes) {
    terms.add(kAlong ? Doubles::of(value).only(lanes) : Doubles::of(value));
  }
  INLINE void merge(const Sum& other) {
    terms.add(other.terms.by_lane());
  }
  INLINE Vector<T> sum() const {
    return narrow<T>(terms.total());
  }
  INLINE Vector<T> mean(i64 count) const {
    return narrow<T>(terms.total() / f64(count));
  }

  Terms<T, kAlong> terms;
};

template <class T, bool kAlong>
struct Sum<T, kAlong, false> {
  INLINE void add(Vector<T> value, Lanes lanes) {
    total += kAlong ? where(as_bools(lanes), value, Vector<T>{}) : value;
  }
  INLINE void merge(const Sum& other) {
    total += other.total;
  }
  INLINE Vector<T> sum() const {
    return kAlong ? splat(sum_of_lanes(total)) : total;
  }

  Vector<T> total{};
};

// A mean and a variance, from the deviations from a pivot. Those of constant data are exactly zero.
template <class T, bool kAlong>
struct Moments {
  INLINE void add(Vector<T> value, Lanes lanes) {
    if (count == 0) {
      pivot = finite(kAlong ? splat(value[0]) : value);
    }
    const Doubles deviation = kAlong ? (Doubles::of(value) - pivot).only(lanes) : Doubles::of(value) - pivot;
    deviations.add(deviation);
    squares.add(deviation * deviation);
    const i64 before = count;
    count += kAlong ? 32 - __builtin_clz(lanes) : 1;
    // A first value that is an outlier costs up to log2(count) bits, which float64 data cannot spare. So its
    // pivot moves to the mean whenever the count has doubled.
    if (sizeof(T) == 8 && (before ^ count) > before) {
      Moments centred{.pivot = finite(welford_mean())};
      centred.merge(*this);
      *this = centred;
    }
  }
  static INLINE Doubles finite(Vector<T> value) {
    return Doubles::of(value - value == 0 ? value : Vector<T>{});
  }
  INLINE void merge(const Moments& other) {
    const Doubles shift = other.pivot - pivot, theirs = other.deviations.by_lane();
    // Along the reduction only the sum over the lanes matters, so each takes an equal share of the count.
    const Doubles added = shift * (f64(other.count) / (kAlong ? kLanes : 1));
    deviations.add(theirs + added);
    squares.add(other.squares.by_lane() + shift * (theirs + theirs + added));
    count += other.count;
  }
  INLINE Vector<T> welford_mean() const {
    if constexpr (kAlong) {
      return narrow<T>(pivot.low[0] + deviations.total() / f64(count));
    } else {
      return narrow<T>(pivot + deviations.total() / f64(count));
    }
  }
  INLINE Vector<T> var(T correction) const {
    const auto total = deviations.total();
    const auto spread = squares.total() - total * (total / f64(count));
    return maximum(narrow<T>(spread / (f64(count) - correction)), Vector<T>{});
  }

  Doubles pivot{};
  Terms<T, kAlong> deviations{}, squares{};
  i64 count = 0;
};

template <class T, bool kAlong, bool kIsMaximum>
struct Extreme {
  static constexpr T kHighest =
      kIsFloat<T> ? T(kIsFloat<T> ? __builtin_inf() : 0) : T(~0ull >> (65 - 8 * sizeof(T)));
  static constexpr T kNeutral = kIsMaximum ? -kHighest - !kIsFloat<T> : kHighest;
  static constexpr auto better = [](auto a, auto b) { return (kIsMaximum ? b > a : b < a) ? b : a; };

  // NaNs are noted apart, which keeps the chain of dependent instructions short.
  INLINE void add(Vector<T> value, Lanes lanes) {
    value = kAlong ? where(as_bools(lanes), value, splat(kNeutral)) : value;
    best = better(best, value);
    nans |= value != value;
  }
  INLINE void merge(const Extreme& other) {
    best = better(best, other.best);
    nans |= other.nans;
  }
  // A float with all its bits set is NaN.
  INLINE Vector<T> extreme() const {
    using Integers = Bits<Vector<T>>;
    if constexpr (kAlong) {
      const auto any = across_lanes(nans, [](auto a, auto b) { return a | b; });
      return Vector<T>(Integers(splat(across_lanes(best, better))) | any);
    }
    return Vector<T>(Integers(best) | nans);
  }

  Vector<T> best = splat(kNeutral);
  Bits<Vector<T>> nans{};
};
