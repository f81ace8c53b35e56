// The scalar operand of a node or a lowering.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// A real scalar. Unlike c10::Scalar it is trivially copyable.
struct Number {
  enum class Type : uint8_t { Bool, Int, Float } type = Type::Int;
  int64_t integer = 0;
  double real = 0;

  static Number of(bool value) {
    return {Type::Bool, value, static_cast<double>(value)};
  }
  static Number of(int64_t value) {
    return {Type::Int, value, static_cast<double>(value)};
  }
  static Number of(double value) {
    return {Type::Float, 0, value};
  }
  static Number of(const c10::Scalar& value) {
    return value.isFloatingPoint() ? of(value.toDouble())
        : value.isBoolean()        ? of(value.toBool())
                                   : of(value.toLong());
  }
  c10::Scalar scalar() const {
    return type == Type::Float ? c10::Scalar(real)
        : type == Type::Bool   ? c10::Scalar(integer != 0)
                               : c10::Scalar(integer);
  }
  int64_t bits() const {
    return type == Type::Float ? std::bit_cast<int64_t>(real) : integer;
  }
};

} // namespace eagerlayout
