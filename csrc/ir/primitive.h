// A primitive is an ATen op with its dtypes and options fixed: what one node of a pending graph computes.
// Python declares them, and knows the scalar expression for each id.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Primitives are never destroyed, so nodes hold raw pointers to them.
struct Primitive {
  // Where the ATen fallback finds each of the op's arguments.
  struct Argument {
    enum class Source { Input, Scalar, Float, WrappedNumber, HostTensor, Fixed } source;
    int index = 0; // Into the node's inputs or scalars.
    ScalarType dtype = ScalarType::Undefined; // Of a HostTensor.
    c10::IValue value; // Of a Fixed argument.
  };
  // The ops that folding and fusion need to recognise. A FloatTotal is a sum that accumulates in float32.
  // An Extreme is a reduction to the maximum or minimum. A Random op maps positions to random values, and
  // costs more than its inputs suggest. A Moment is a norm's mean or biased variance, which need not round as
  // `var_mean` does.
  enum class Role {
    Other,
    Cast,
    Sum,
    Relu,
    Hardtanh,
    FloatTotal,
    Rsqrt,
    Random,
    Extreme,
    Silu,
    Gelu,
    Moment
  };

  int64_t id;
  c10::OperatorHandle op;
  // The in-place and `out=` overloads, which overwrite an input that nothing else needs.
  std::optional<c10::OperatorHandle> in_place, out;
  std::vector<Argument> arguments;
  ScalarType dtype;
  // How a kernel receives each scalar: Float, Double or Long.
  std::vector<ScalarType> scalar_types;
  // Bit i: the op is affine in input i.
  uint32_t affine_inputs;
  // For each such input, the operand that must be zero to make the op linear in that input, or -1 if it is
  // linear already. Operands are numbered with the inputs first and then the scalars.
  std::vector<int> addends;
  Role role;
  // Which of the op's outputs is the primitive's result.
  int result;
};

} // namespace eagerlayout
