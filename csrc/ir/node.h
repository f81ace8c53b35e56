// The IR: a graph of nodes, each of which is one tensor value. A node is either pending (an expression of its
// inputs, which are "below" it) or a buffer (in memory). Nodes are created, read and dropped under the Lock.
#pragma once

#include "base/counted.h"
#include "base/number.h"
#include "base/pool.h"
#include "base/strides.h"
#include "base/tensors.h"
#include "device/block.h"
#include "device/lane.h"
#include "ir/primitive.h"

namespace eagerlayout {

struct Node;
struct BorrowedStorage;
struct ExternOp;
struct ReadHook;

// Keeps a node alive, without counting as a use.
using NodePtr = Counted<Node>;

// A reference through which the node's value will be read: an edge of the graph, a lazy storage, a live
// register of a lowering, or a root of an evaluation. Fusion and folding count only these references.
class Use {
 public:
  Use() = default;
  Use(NodePtr node);
  Use(const Use& other) : Use(other.node_) {}
  Use(Use&& other) noexcept = default;
  Use& operator=(Use other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Use() {
    reset();
  }

  void reset();
  operator const NodePtr&() const {
    return node_;
  }
  Node* get() const {
    return node_.get();
  }
  Node* operator->() const {
    return get();
  }
  Node& operator*() const {
    return *node_;
  }
  explicit operator bool() const {
    return get() != nullptr;
  }

 private:
  NodePtr node_;
};

constexpr size_t kMaxRank = 8;

// The weight cache's admission state for one buffer. `strikes` counts its consecutive entries that were
// dropped unused, `refusals_left` is how many more requests to refuse for that reason, and `seen` is set by
// the first request.
struct Backoff {
  int strikes = 0, refusals_left = 0;
  bool seen = false;
};

// Identifies a forward pass that has used cached weights: see eval/weight_refresh.h. Zero means none.
using Pass = uint64_t;

// How a pending node is computed: see Node::Kind for each field's meaning. Empty in a buffer.
struct Expression {
  c10::SmallVector<Use, 3> inputs;
  c10::SmallVector<Number, 2> scalars;
  const Primitive* primitive = nullptr;
  std::shared_ptr<const ExternOp> extern_op;
  uint32_t dims = 0;
  Dims base_strides;
};

// Where a buffer's elements lie in its storage, or a view's in its input.
struct Addressing {
  Dims strides;
  int64_t offset = 0;
};

// The memory of a computed node. Empty while the node is pending.
struct Buffer {
  c10::Storage storage;
  // Set while the storage is borrowed from a plain tensor. The node is then among its readers.
  BorrowedStorage* borrowed = nullptr;
  // The lane's count of `synchronisations` when the node last became a buffer.
  int64_t stored_at = 0;
  // The epoch of the lane in which the data was written.
  int64_t epoch = 0;
};

// Summaries of the expression below a node, which save walking it. They may overestimate, since they are not
// updated when the node's inputs are computed.
struct Hints {
  // The longest chain of pending nodes below.
  int depth = 0;
  // Whether the value comes from data in a hidden layout.
  bool from_hidden = false;
  // Whether a pending extern node may be found at or below this one.
  bool awaits_extern = false;
  // Whether the value is an affine function of a pending extern node.
  bool foldable = false;
  // Whether the expression contains an rsqrt, as a norm's scale does.
  bool from_rsqrt = false;
  // Whether the value of a pending write may be found at or below this one.
  bool awaits_write = false;
  // Whether the value is a "waiting sum": a reduction over dimensions that include the first, or an op on
  // such a result that is no larger. It waits to join another kernel as a sibling. It keeps far larger inputs
  // alive, so it stays pending only until the next op that is not deferred.
  bool waits = false;
};

// Other forms of the value that are kept because they may save a kernel some work.
struct Memo {
  // A cast of this value that was computed while the value was pending, for the next op that asks for the
  // same cast. It goes when a kernel next reads the value, since the program has then moved on, and normally
  // also when the value is stored. But one private buffer, the latest that had a cast to a narrower dtype,
  // keeps it: under autocast, a block's shortcut casts the residual stream a second time.
  NodePtr stored_cast;
  // An expression for this buffer's value, for rematerialisation: a kernel that reads `source` can recompute
  // the value instead of loading it too. It is kept only while a lazy storage holds `source` anyway. The
  // source lists this node in its `derived`.
  Use pending_form;
  Node* source = nullptr;
  c10::SmallVector<Node*, 1> derived;
};

// What the fusion planner and the weight cache note about a node.
struct History {
  // How many kernels computed the value without storing it.
  int times_computed = 0;
  // How many ops have read a slice of the value while it was pending.
  int slices = 0;
  // The node's number in the last walk, such as a GraphKey's, that met it, and that walk's identity.
  int number = 0;
  uint64_t numbered_in = 0;
  // How many entries of the weight cache were made from this buffer.
  int cache_entries = 0;
  Backoff backoff;
  // Whether a flush tried to compute the value and failed.
  bool failed = false;
  // Whether the node is the value of a pending write, and so will become a borrowed buffer.
  bool is_written_later = false;
  // For a view: whether the rest of its input is zeros, which follow it along each dimension.
  bool omits_padding = false;
  // Whether a Batch holds the launch that stores the node.
  bool is_batched = false;
};

// The identity for a new walk that numbers nodes.
inline uint64_t begin_walk() {
  static uint64_t walks = 0;
  return ++walks;
}

// A tensor value. The value never changes, but its form may: a pending node becomes a buffer in place. The
// groups of fields are base classes so that a node stays one flat allocation. The groups that are read most
// often come last, and so share cache lines with the node's own fields.
struct Node final : Memo, Addressing, Expression, Buffer, History, Hints, Pooled<Node, Threads::UnderLock> {
  enum class Kind : uint8_t {
    Buffer, // `storage` at `strides` and `offset`.
    View, // `strides` and `offset` into inputs[0], as if that were laid out densely with `base_strides`.
    Pointwise, // `primitive` of the broadcast inputs and `scalars`.
    Reduction, // `primitive` over the dimensions of inputs[0] in the mask `dims`, with or without keepdim.
    Concat, // The inputs joined along dimension `dims`.
    Gather, // inputs[0] at the positions inputs[1] along dimension `dims`: see make_gather().
    Constant, // scalars[0] everywhere.
    Iota, // 0, 1, 2, ... along its one dimension.
    Extern, // `extern_op` of the inputs.
  };

  Node(Kind kind, IntArrayRef sizes, ScalarType dtype, c10::Device device);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool is_buffer() const {
    return kind == Kind::Buffer;
  }
  // A buffer that the program cannot write to.
  bool is_private() const {
    return is_buffer() && !borrowed;
  }
  bool has_role(Primitive::Role role) const {
    return kind == Kind::Pointwise && primitive->role == role;
  }
  int64_t bytes() const {
    return numel * static_cast<int64_t>(c10::elementSize(dtype));
  }
  void add_input(NodePtr input);
  // Turns the node into a buffer with the same value, and drops its expression.
  void become_buffer(c10::Storage new_storage, IntArrayRef new_strides, int64_t new_offset);
  // Takes the expression or the buffer of `equal`, which has the same value.
  void become(const Node& equal);
  // Adds `change` to `holders`, and updates what depends on whether there are any.
  void count_holder(int change);
  // Sets this buffer's `pending_form` to `equal`, whose only large input is `from`.
  void remember_pending_form(NodePtr equal, Node& from);
  // Undoes remember_pending_form().
  void forget_pending_form();

  // How many NodePtrs point here, those inside Uses included. Only tests of whether memory can be reused
  // may read it.
  int owners = 0;
  // How many Uses point here, and how many lazy storages hold the node.
  int uses = 0, holders = 0;
  Kind kind;
  const ScalarType dtype;
  const c10::Device device;
  // That of the stream which was current when the node was made.
  Lane& lane;
  const Dims sizes;
  const int64_t numel;
  // The newest forward pass that any of the value's inputs came from.
  Pass pass = 0;
  // An upper bound on the elements' absolute values. If it is finite, no element is NaN either.
  double magnitude = std::numeric_limits<double>::infinity();
};

inline Use::Use(NodePtr node) : node_(std::move(node)) {
  if (node_) {
    ++node_->uses;
  }
}

inline void Use::reset() {
  if (node_) {
    --node_->uses;
    node_.reset();
  }
}

// The epochs in which the runtime last used a plain storage on one lane, and last wrote it there.
struct StreamUse {
  Lane* lane;
  int64_t last = 0, last_write = 0;
  // Whether the program has told torch's allocator that the stream uses the memory.
  bool is_recorded = false;
};

// The runtime's record of a plain tensor's storage that it has borrowed: see write_barrier.h.
//
// Invariant: between calls into the runtime, a storage is armed exactly while it has readers, is on loan or
// has a pending write.
struct BorrowedStorage final : Pooled<BorrowedStorage, Threads::UnderLock> {
  explicit BorrowedStorage(const c10::Storage& original);

  // A weak reference, which still keeps the StorageImpl's address, this record's key, from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  // The buffer nodes that borrow the storage.
  c10::SmallVector<Node*, 2> readers;
  // The storage's data pointer when it was armed, or null. A resize can replace the memory without firing the
  // write hook.
  const void* armed_memory = nullptr;
  // Whether the program holds a raw address, through which it can write without firing the write hook.
  bool escaped = false;
  // Whether it is one of DDP's buckets: see tensor/reducer.h.
  bool is_bucket = false;
  // Holds the storage while it is on loan to queued commands: see loans.h.
  c10::Storage loan;
  // The last such command, and the last that writes.
  Ticket last_use = 0, last_write = 0;
  // See stream_uses.h.
  c10::SmallVector<StreamUse, 1> uses;
  // The lane that allocated the memory, if that is known.
  Lane* home = nullptr;
  // The index of the storage's pending write, or -1: see pending_writes.h.
  int pending_write = -1;
  // The hook of the tensor that the next command writes. Valid only until that is queued.
  ReadHook* read_hook = nullptr;
  // A private copy of a CPU weight that cannot be armed: see borrow_weight().
  NodePtr mirror;
  Backoff backoff;
};

// Removes the node from its storage's readers, and disarms the storage if none remain. Called when the node
// dies or gets a private copy.
void stop_borrowing(Node& node);

void disarm_if_unused(BorrowedStorage& borrowed, const c10::Storage& storage);
// How many of the program's tensors and storage objects have a borrowed storage.
int64_t count_tensors(const BorrowedStorage& borrowed, c10::StorageImpl& storage);
// Whether only the runtime still holds a borrowed node's storage.
bool is_abandoned(const Node& borrowed);

// The bytes of one device's buffer nodes.
struct BufferBytes {
  int64_t total = 0;
  // The bytes of buffers that no lazy storage holds: an upper bound on what only pending values keep alive.
  int64_t unowned = 0;
};
inline ByDevice<BufferBytes> buffer_bytes;

inline NodePtr make_node(Node::Kind kind, IntArrayRef sizes, ScalarType dtype, c10::Device device) {
  return NodePtr(new Node(kind, sizes, dtype, device));
}
NodePtr make_buffer(const at::Tensor& tensor);
NodePtr make_view(NodePtr base, IntArrayRef base_strides, Strided view, int64_t offset);
// A pending copy, which can be stored in a layout of its own.
NodePtr make_copy(NodePtr source);
NodePtr make_reshape(NodePtr source, IntArrayRef sizes);
NodePtr make_pointwise(
    const Primitive& primitive,
    IntArrayRef sizes,
    c10::ArrayRef<NodePtr> inputs,
    c10::ArrayRef<Number> scalars);
NodePtr make_reduction(
    const Primitive& primitive,
    NodePtr input,
    uint32_t dims,
    bool keep_dims,
    c10::ArrayRef<Number> scalars);
NodePtr make_concat(c10::ArrayRef<NodePtr> pieces, int64_t dim);
// As `torch.gather`, but each other dimension of the int64 `index` has the table's size or is broadcast.
// Every index must be in range.
NodePtr make_gather(NodePtr table, int64_t dim, NodePtr index);
NodePtr make_constant(Number value, IntArrayRef sizes, ScalarType dtype, c10::Device device);
// The node has the dtype and the device of its first input.
NodePtr make_extern(std::shared_ptr<const ExternOp> op, IntArrayRef sizes, c10::ArrayRef<NodePtr> inputs);

// Another node with the same expression.
NodePtr make_twin(const Node& node);

// Copies pending nodes and shares buffers, so that a graph can be evaluated and still be left as it was.
class GraphCopier {
 public:
  // What stands for a buffer in the copy. If that is null, so is the copy.
  using ForBuffer = NodePtr (*)(Node&);
  explicit GraphCopier(ForBuffer for_buffer = [](Node& buffer) { return NodePtr(&buffer); })
      : for_buffer_(for_buffer) {}

  NodePtr copy(Node& node);

 private:
  const ForBuffer for_buffer_;
  ska::flat_hash_map<Node*, NodePtr> copies_;
};

// Where a value lies in memory.
struct Location {
  Node* buffer;
  Dims strides;
  int64_t offset;
};
// The location of a buffer, or of a view of a buffer that strides can express. Empty for any other node.
std::optional<Location> locate(Node& node);

} // namespace eagerlayout
