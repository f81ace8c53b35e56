// An operand: where a tensor's elements lie, for device work to read. Unlike a tensor it has no address,
// since its memory may be a queued command's to allocate or to write. Needs the Lock.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

struct Operand {
  // False for an operand that is left out, such as a missing bias.
  explicit operator bool() const {
    return static_cast<bool>(storage);
  }
  int64_t offset_bytes() const {
    return offset * c10::elementSize(dtype);
  }
  int64_t bytes() const {
    return c10::multiply_integers(sizes) * c10::elementSize(dtype);
  }
  // The first element's address modulo `alignment`. Memory that comes late is aligned.
  int64_t misalignment(int64_t alignment) const {
    return (reinterpret_cast<uintptr_t>(storage.data()) + offset_bytes()) % alignment;
  }
  Operand restrided(IntArrayRef new_sizes, IntArrayRef new_strides) const {
    return {storage, borrowed, dtype, Dims(new_sizes), Dims(new_strides), offset};
  }

  c10::Storage storage = {};
  // Set if the storage is a plain tensor's, and null if it is private.
  BorrowedStorage* borrowed = nullptr;
  ScalarType dtype = ScalarType::Undefined;
  Dims sizes = {}, strides = {};
  int64_t offset = 0;
  // Set only for the tensor that an in-place op writes.
  bool is_written = false;
};

Operand operand_at(const Location& location, IntArrayRef sizes);
// For a tensor that the program does not have, such as a library's result. It may be undefined.
Operand private_operand(const at::Tensor& tensor);
// A buffer node for a private operand.
NodePtr make_buffer(Operand operand);

// A read-only alias, for work that the calling thread issues. Waits for the queued commands that the work
// could overtake. It does not fire a borrowed storage's write hook.
at::Tensor to_tensor(const Operand& operand);
inline at::Tensor tensor_at(const Location& location, IntArrayRef sizes) {
  return to_tensor(operand_at(location, sizes));
}

} // namespace eagerlayout
