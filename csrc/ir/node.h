// The graph of pending values. Nodes are created, read and dropped under the Lock.
#pragma once

#include "base/counted.h"
#include "base/number.h"
#include "base/pool.h"
#include "base/strides.h"
#include "ir/primitive.h"

namespace eagerlayout {

struct Node;
struct BorrowedStorage;
struct ExternOp;

// Keeps a node alive, and has no say in how it is computed.
using NodePtr = Counted<Node>;

// A reference through which the node's value will be read: an edge of the graph, a lazy tensor, a live
// register of a lowering, or a root of an evaluation. Fusion and folding count these alone.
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

// How often a constant was cached in vain, and how many more requests to turn down because of it.
struct Backoff {
  int strikes = 0, refusals_left = 0;
  bool seen = false;
};

// Numbers the forward passes that have used cached weights: see weight_refresh.h. Zero is none.
using Pass = uint64_t;

// How a pending node is computed. Empty in a buffer.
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
  // The count of synchronisations when the node last became a buffer.
  int64_t stored_at = 0;
};

// Summaries of the expression below a node, which spare a walk. They are upper bounds, since a node is not
// told when its inputs are computed.
struct Hints {
  // The longest chain of pending nodes below.
  int depth = 0;
  // Whether the value comes from data in a hidden layout.
  bool rearranged = false;
  // Whether a pending extern node may be found at or below this one.
  bool awaits_extern = false;
  // Whether the value is an affine function of a pending extern node.
  bool foldable = false;
  // Whether the expression has a reciprocal square root in it, as a norm's scale does.
  bool from_rsqrt = false;
  // Whether it is a sum over outer dimensions, or a few ops of that size away from one. Such a value keeps
  // far larger ones alive, so it stays pending only until the next op that runs.
  bool waits = false;
};

// Other forms of the value that are kept because they may save a kernel some work.
struct Memo {
  // A computed cast of this pending value, for the next op that asks for the same cast.
  NodePtr stored_cast;
  // A buffer's pending form, kept while a tensor holds `source` anyway: a kernel that reads the source can
  // recompute the value instead of reading it too. The source lists the node among its `derived`.
  Use pending_form;
  Node* source = nullptr;
  c10::SmallVector<Node*, 1> derived;
};

// What the fusion planner and the weight cache note about a node.
struct History {
  // How many kernels computed the value without storing it.
  int times_computed = 0;
  // How many ops have read a part of it while it was pending.
  int slices = 0;
  // Its number in the last graph key that met it, and that key's identity.
  int number = 0;
  uint64_t numbered_in = 0;
  // How many entries of the weight cache were made from it.
  int cache_entries = 0;
  Backoff backoff;
  // Whether a flush tried to compute it and could not.
  bool failed = false;
};

// A value. What it stands for never changes; how it is held does, when it becomes a buffer. The groups of
// fields are base classes so that a node stays one flat allocation.
struct Node final : Expression, Addressing, Buffer, Hints, Memo, History, Pooled<Node, Threads::UnderLock> {
  enum class Kind : uint8_t {
    Buffer, // `storage` at `strides` and `offset`.
    View, // `strides` and `offset` into inputs[0], as if that were laid out densely with `base_strides`.
    Pointwise, // `primitive` of the broadcast inputs and `scalars`.
    Reduction, // `primitive` over the dimensions of inputs[0] in the mask `dims`, which it may keep.
    Concat, // The inputs joined along dimension `dims`.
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
  // Keeps the value and drops the expression.
  void become_buffer(c10::Storage new_storage, IntArrayRef new_strides, int64_t new_offset);
  // Keeps the value and takes another expression for it.
  void become(const Node& equal);
  void count_holder(int change);
  // Lets this buffer remember `equal`, a pending form of it whose only large input is `from`.
  void remember(NodePtr equal, Node& from);
  void forget_expression();

  // How many NodePtrs point here, those inside Uses included. Only tests of whether memory can be reused
  // may read it.
  int owners = 0;
  // How many Uses point here, and how many lazy storages hold the node.
  int uses = 0, holders = 0;
  Kind kind;
  const ScalarType dtype;
  const c10::Device device;
  const Dims sizes;
  const int64_t numel;
  // The newest forward pass that the value descends from.
  Pass pass = 0;
  // No element is larger than this. Where it is finite, none is a NaN either.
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

// What the runtime remembers about a plain storage.
//
// Invariant: between calls into the runtime, a storage is armed exactly while it has readers.
struct BorrowedStorage final : Pooled<BorrowedStorage, Threads::UnderLock> {
  explicit BorrowedStorage(const c10::Storage& original);

  // Weak, yet it keeps the address, which is this watch's key, from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  c10::SmallVector<Node*, 2> readers;
  // The memory that was armed, or null. Resizing a storage replaces its memory without tripping.
  const void* armed_memory = nullptr;
  // The program holds a raw address, so writes cannot be seen.
  bool escaped = false;
  // The count of `synchronisations` when the runtime first met the storage.
  const int64_t met_at;
  // A private copy of a weight whose writes cannot be seen.
  NodePtr mirror;
  Backoff backoff;
};

// Called by a node that dies or takes a copy.
void stop_borrowing(Node& node);

// Whether only the runtime still holds a borrowed node's storage.
bool is_abandoned(const Node& borrowed);

// The bytes of buffer nodes, summed over all devices.
struct BufferBytes {
  int64_t total = 0;
  // Of those that no tensor holds: an upper bound on what only pending values keep alive.
  int64_t unowned = 0;
};
inline BufferBytes buffer_bytes;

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
NodePtr make_constant(Number value, IntArrayRef sizes, ScalarType dtype, c10::Device device);
// It has the dtype and the device of its first input.
NodePtr make_extern(std::shared_ptr<const ExternOp> op, IntArrayRef sizes, c10::ArrayRef<NodePtr> inputs);

// Another node with the same expression.
NodePtr make_twin(const Node& node);

// Copies pending nodes and shares buffers, so that a graph can be evaluated and still be left as it was.
class GraphCopier {
 public:
  NodePtr copy(Node& node);

 private:
  ska::flat_hash_map<Node*, NodePtr> copies_;
};

// Where a value lies in memory.
struct Location {
  Node* buffer;
  Dims strides;
  int64_t offset;
};
// Finds a buffer, or a view of one that strides can express.
std::optional<Location> locate(Node& node);

// A tensor to read a located value through.
at::Tensor tensor_at(const Location& location, IntArrayRef sizes);

} // namespace eagerlayout
