#include "ir/operand.h"

#include "base/tensors.h"
#include "device/queue.h"
#include "ir/stream_uses.h"

namespace eagerlayout {

Operand operand_at(const Location& location, IntArrayRef sizes) {
  const Node& buffer = *location.buffer;
  return {buffer.storage, buffer.borrowed, buffer.dtype, Dims(sizes), location.strides, location.offset};
}

Operand private_operand(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  return {
      tensor.unsafeGetTensorImpl()->unsafe_storage(),
      nullptr,
      tensor.scalar_type(),
      Dims(tensor.sizes()),
      Dims(tensor.strides()),
      tensor.storage_offset()};
}

NodePtr make_buffer(Operand operand) {
  auto node = make_node(Node::Kind::Buffer, operand.sizes, operand.dtype, operand.storage.device());
  node->storage = std::move(operand.storage);
  node->strides = std::move(operand.strides);
  node->offset = operand.offset;
  return node;
}

at::Tensor to_tensor(const Operand& operand) {
  if (!operand) {
    return {};
  }
  Queue& queue = Queue::of(operand.storage.device());
  if (operand.borrowed) {
    note_use(*operand.borrowed, Lane::current(queue.device), operand.is_written);
    queue.wait_for(operand.borrowed->last_write, "a tensor was read after a write in place");
  } else {
    queue.resolve(*operand.storage.unsafeGetStorageImpl());
  }
  c10::Storage storage = operand.borrowed ? unguarded(operand.storage) : operand.storage;
  return make_tensor(std::move(storage), operand.dtype, {operand.sizes, operand.strides}, operand.offset);
}

} // namespace eagerlayout
