// Loads and stores. None touches memory for a lane outside `lanes`, where a load gives anything.
#pragma once

#include "vectors.h"

// How each dtype is stored, and converted to and from the vector that carries it.
template <class T>
struct Plain {
  using Stored = T;
  static INLINE Vector<T> decode(Vector<T> stored) {
    return stored;
  }
  static INLINE Vector<T> encode(Vector<T> value) {
    return value;
  }
};

template <class T = u8>
struct Boolean {
  using Stored = T;
  static INLINE Bools decode(Vector<T> stored) {
    return convert<i32>(stored) != 0;
  }
  static INLINE Vector<T> encode(Bools value) {
    return convert<T>(value) & 1;
  }
};

template <class T = u16>
struct BFloat16 {
  using Stored = T;
  static INLINE Vector<f32> decode(Vector<T> stored) {
    return Vector<f32>(convert<u32>(stored) << 16);
  }
  static INLINE Vector<T> encode(Vector<f32> value) {
    return convert<T>(Vector<u32>(value) >> 16);
  }
};

template <class T = u16>
struct Float16 {
  using Stored = T;
  // The difference between the two formats' exponent biases.
  static constexpr i32 kBias = 112 << 23;
  static INLINE Vector<f32> decode(Vector<T> stored) {
    const Vector<i32> bits = convert<i32>(stored), size = bits & 0x7fff, normal = (size << 13) + kBias;
    const auto subnormal = Vector<i32>(convert<f32>(size) * 0x1p-24f);
    return Vector<f32>(
        (size < 0x400        ? subnormal
             : size < 0x7c00 ? normal
                             : normal + kBias) |
        (bits ^ size) << 16);
  }
  static INLINE Vector<T> encode(Vector<f32> value) {
    const Vector<i32> bits = Vector<i32>(value), size = bits & 0x7fffffff, normal = (size - kBias) >> 13;
    // The last bit of 0.5 is worth float16's smallest number.
    const Vector<i32> subnormal = Vector<i32>(Vector<f32>(size) + 0.5f) & 0x3ff;
    // A NaN keeps its payload, since a copy of integers that are packed as float16 must be exact.
    const Vector<i32> special = 0x7c00 | (size >> 13 & 0x3ff);
    return convert<T>(
        (normal < 0x400        ? subnormal
             : normal < 0x7c00 ? normal
                               : special) |
        (bits >> 16 & 0x8000));
  }
};

template <class T>
static __attribute__((noinline)) Vector<T> read_lanes(const T* first, i64 stride, Lanes lanes) {
  if (lanes == kAllLanes) {
    return with_lanes([&]<int... each> { return Vector<T>{first[each * stride]...}; });
  }
  T values[kLanes] = {};
  for (; lanes; lanes &= lanes - 1) {
    values[__builtin_ctz(lanes)] = first[__builtin_ctz(lanes) * stride];
  }
  Vector<T> vector;
  __builtin_memcpy(&vector, values, sizeof vector);
  return vector;
}

template <class T>
static __attribute__((noinline)) void write_lanes(T* first, i64 stride, Vector<T> vector, Lanes lanes) {
  if (lanes == kAllLanes) {
    return with_lanes([&]<int... each> { ((first[each * stride] = vector[each]), ...); });
  }
  for (; lanes; lanes &= lanes - 1) {
    first[__builtin_ctz(lanes) * stride] = vector[__builtin_ctz(lanes)];
  }
}

// The masked instructions are written out because the header of intrinsics takes half a second to compile.
// AddressSanitizer would not see them.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)

// A vector and the register, of at least 16 bytes, that holds it.
template <class T>
union InRegister {
  Vector<T, sizeof(Vector<T>) < 16 ? 16 / sizeof(T) : kLanes> whole;
  Vector<T> vector;
};

template <class T>
static INLINE Vector<T> read_masked(const T* first, Lanes lanes) {
  InRegister<T> value;
  asm("vmovdqu%c3 %1, %0%{%2%}%{z%}"
      : "=v"(value.whole)
      : "m"(*reinterpret_cast<const T(*)[kLanes]>(first)), "Yk"(lanes), "i"(8 * sizeof(T)));
  return value.vector;
}

template <class T>
static INLINE void write_masked(T* first, Vector<T> vector, Lanes lanes) {
  const InRegister<T> value{.vector = vector};
  asm("vmovdqu%c3 %1, %0%{%2%}"
      : "+m"(*reinterpret_cast<T(*)[kLanes]>(first))
      : "v"(value.whole), "Yk"(lanes), "i"(8 * sizeof(T)));
}

#else

#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
constexpr int kSmallestMasked = 4;
#else
constexpr int kSmallestMasked = 16;
#endif

template <class T>
static INLINE Vector<T> read_masked(const T* first, Lanes lanes) {
  Vector<T> vector;
  if constexpr (sizeof(T) >= kSmallestMasked) {
    asm("vmaskmovps %1, %2, %0"
        : "=x"(vector)
        : "m"(*reinterpret_cast<const T(*)[kLanes]>(first)),
          "x"(convert<Element<Bits<Vector<T>>>>(as_bools(lanes))));
  } else {
    vector = read_lanes(first, 1, lanes);
  }
  return vector;
}

template <class T>
static INLINE void write_masked(T* first, Vector<T> vector, Lanes lanes) {
  if constexpr (sizeof(T) >= kSmallestMasked) {
    asm("vmaskmovps %1, %2, %0"
        : "+m"(*reinterpret_cast<T(*)[kLanes]>(first))
        : "x"(vector), "x"(convert<Element<Bits<Vector<T>>>>(as_bools(lanes))));
  } else {
    write_lanes(first, 1, vector, lanes);
  }
}

#endif

// A whole vector takes no mask: AMD's processors do not prefetch for masked accesses, which makes a large
// tensor up to eight times as slow to read.
template <class T>
static INLINE Vector<T> read(const T* first, Lanes lanes) {
  if (__builtin_expect(lanes != kAllLanes, false)) {
    return read_masked(first, lanes);
  }
  Vector<T> vector;
  __builtin_memcpy(&vector, first, sizeof vector);
  return vector;
}

template <class T>
static INLINE void write(T* first, Vector<T> vector, Lanes lanes) {
  if (__builtin_expect(lanes != kAllLanes, false)) {
    return write_masked(first, vector, lanes);
  }
  __builtin_memcpy(first, &vector, sizeof vector);
}

// Each round interleaves the first half of the rows with the second.
template <class T>
static INLINE void transpose(Vector<T> (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2) {
    Vector<T> mixed[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      const Vector<T> a = rows[row], b = rows[row + kLanes / 2];
      with_lanes([&]<int... each> {
        mixed[2 * row] = Vector<T>{(each % 2 ? b : a)[each / 2]...};
        mixed[2 * row + 1] = Vector<T>{(each % 2 ? b : a)[(kLanes + each) / 2]...};
      });
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      rows[row] = mixed[row];
    }
  }
}

// Reads the `columns` of some `rows` of a square, and gives a vector for each column.
template <class T>
static __attribute__((noinline)) void
read_square(Vector<T>* square, const T* first, i64 stride, Lanes rows, Lanes columns) {
  Vector<T> values[kLanes] = {};
  for (; rows; rows &= rows - 1) {
    const T* row = first + __builtin_ctz(rows) * stride;
    values[__builtin_ctz(rows)] = read(row, columns);
    __builtin_prefetch(row + 2 * kLanes, 0, 2);
  }
  transpose<T>(values);
#pragma GCC unroll 16
  for (int column = 0; column < kLanes; ++column) {
    square[column] = values[column];
  }
}

// A kernel's operand. Each access takes the offset of the first lane's element.
template <class Format>
struct Buffer {
  using T = typename Format::Stored;

  INLINE auto load(i64 offset, Lanes lanes) const {
    return Format::decode(read(data + offset, lanes));
  }
  // A masked load from an unmapped page is slow, and `lanes` is often empty under a guard.
  INLINE auto load_guarded(i64 offset, Lanes lanes) const {
    return Format::decode(lanes ? read(data + offset, lanes) : Vector<T>{});
  }
  INLINE auto load_strided(i64 offset, i64 stride, Lanes lanes) const {
    return Format::decode(read_lanes(data + offset, stride, lanes));
  }
  template <class V>
  INLINE auto load_gathered(i64 offset, i64 stride, V moves, Lanes lanes) const {
    return Format::decode(with_lanes([&]<int... each> {
      return Vector<T>{(lanes >> each & 1 ? data[offset + each * stride + moves[each]] : T{})...};
    }));
  }
  INLINE auto load_one(i64 offset, Lanes lanes) const {
    return Format::decode(splat<T>(lanes ? data[offset] : T{}));
  }

  // The offset may lie outside the tensor.
  INLINE void prefetch(i64 offset) const {
    __builtin_prefetch(data + offset);
  }

  template <class V>
  INLINE void store(i64 offset, V value, Lanes lanes) const {
    write(data + offset, Format::encode(value), lanes);
  }
  template <class V>
  INLINE void store_strided(i64 offset, i64 stride, V value, Lanes lanes) const {
    write_lanes(data + offset, stride, Format::encode(value), lanes);
  }
  template <class V>
  INLINE void store_one(i64 offset, V value, Lanes) const {
    data[offset] = Format::encode(value)[0];
  }

  T* data;
};

// A transposed copy of part of an operand that is contiguous along x: a square for each step of r.
template <class Format, int kSteps>
struct Tile {
  INLINE void fill(i64 step, Buffer<Format> buffer, i64 offset, i64 stride, Lanes rows, Lanes columns) {
    if (rows) {
      read_square(squares[step], buffer.data + offset, stride, rows, columns);
    }
  }
  INLINE auto load(i64 step, i64 column) const {
    return Format::decode(squares[step][column]);
  }

  Vector<typename Format::Stored> squares[kSteps][kLanes];
};

// A kernel's argument, of which a float32 takes the first half.
template <class T>
static INLINE T unpack(const i64& argument) {
  T value;
  __builtin_memcpy(&value, &argument, sizeof value);
  return value;
}
