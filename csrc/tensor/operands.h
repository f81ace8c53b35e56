// Converts between the program's tensors and graph nodes. Everything here needs the Lock.
#pragma once

#include "ir/operand.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {

// Whether a node can represent the tensor: ordinary, not empty, of a supported rank and dtype, and within the
// bounds of its storage.
bool is_representable(const at::Tensor& tensor);

// The tensor's current value as a node. If the tensor is plain, the caller must run protect_borrowed() before
// it releases the Lock, or drop the node.
NodePtr value_of(const at::Tensor& tensor);

// The same for a weight: see borrow_weight().
NodePtr weight_of(const at::Tensor& tensor);

// Whether the tensor has the sizes of its lazy storage's node, and the storage's strides.
bool has_geometry(const at::Tensor& tensor, const LazyStorage& lazy);

// Whether the tensor has each element of its lazy storage exactly once.
bool covers_storage(const at::Tensor& tensor, const LazyStorage& lazy);

// Whether the tensor's data is in a layout other than the visible one, or would be if it were computed now.
bool is_hidden(const at::Tensor& tensor);

// Whether the tensor's value has yet to be computed.
bool is_pending(const at::Tensor& tensor);

// Operands for an op to read in place of `tensor`: with its visible strides, with the given dense
// strides, or in whichever dense layout costs least.
Operand read_visible(const at::Tensor& tensor);
Operand read_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy);
Operand read_dense(const at::Tensor& tensor, const Policy& policy);

// The operand through which a queued op may write the tensor in place. A lazy tensor stays lazy, with a
// buffer of its own in the visible layout. Not set for a plain tensor that cannot be protected.
Operand write_visible(const at::Tensor& tensor, const Policy& policy);

// The operand through which a kernel may write a plain tensor that has escaped for a queued write.
Operand destination_for(const at::Tensor& tensor, const Policy& policy);

// Whether assign() would write to the tensor's memory, and not just give its lazy storage a new node.
bool is_assigned_as_plain(const at::Tensor& tensor);

// Gives a dense tensor a new value, for which prepare_to_assign() must have run before any of its nodes was
// made. Then call perform_due_writes().
void prepare_to_assign(const at::Tensor& tensor);
void assign(const at::Tensor& tensor, NodePtr value, const Policy& policy);

// The tensor's value as a node that is in memory with `strides`.
NodePtr value_as(const at::Tensor& tensor, IntArrayRef strides, const Policy& policy);

// Whether an op's result is the sole owner of an ordinary allocation, so that a node can take it over.
bool is_adoptable(const at::Tensor& result);

// Wraps an adoptable result in a lazy tensor, which the program sees with `strides`.
at::Tensor adopt(Operand result, IntArrayRef strides, Pass pass, const Policy& policy);

} // namespace eagerlayout
