// The graph of pending values. Nodes are created, read and dropped under the Lock.
#pragma once

#include "counted.h"
#include "primitive.h"
#include "recycled.h"
#include "strides.h"

namespace eagerlayout {

struct Node;
struct Watch;
struct ConvolutionCall;
using NodePtr = Counted<Node>;

constexpr size_t kMaxRank = 8;

// How often a constant was cached in vain, and how many more requests to turn down because of it.
struct Backoff {
  int strikes = 0, refusals_left = 0;
  bool seen = false;
};

// Numbers the forward passes that have used cached weights: see refresh.h. Zero is none.
using Pass = uint64_t;

// A value. What it stands for never changes; how it is held does, when it becomes a buffer.
struct Node final : Recycled<Node, Threads::UnderLock> {
  enum class Kind : uint8_t {
    Buffer, // `storage` at `strides` and `offset`.
    View, // `strides` and `offset` into inputs[0], as if that were laid out densely with `base_strides`.
    Pointwise, // `primitive` of the broadcast inputs and `scalars`.
    Reduction, // `primitive` over the dimensions of inputs[0] in the mask `dims`, which it may keep.
    Concat, // The inputs joined along dimension `dims`.
    Constant, // scalars[0] everywhere.
    Index, // 0, 1, 2, ... along its one dimension.
    Convolution, // `call` of input, weight and perhaps bias.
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
    return is_buffer() && !watch;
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
  void count_cell(int change);
  // Lets this buffer remember `equal`, a pending form of it whose only large input is `from`.
  void remember(NodePtr equal, Node& from);
  void forget_expression();

  // How many NodePtrs point here.
  int owners = 0;
  Kind kind;
  const ScalarType dtype;
  const c10::Device device;
  const Dims sizes;
  const int64_t numel;

  c10::SmallVector<NodePtr, 3> inputs;
  c10::SmallVector<Number, 2> scalars;
  const Primitive* primitive = nullptr;
  std::shared_ptr<const ConvolutionCall> call;
  uint32_t dims = 0;

  c10::Storage storage;
  Dims strides, base_strides;
  int64_t offset = 0;
  // Set while the storage is borrowed from a plain tensor. The node is then among the watch's readers.
  Watch* watch = nullptr;

  // A cast of this pending value that was stored already, for the next op that asks for the same.
  NodePtr stored_cast;
  // A stored value's pending form, kept while a cell holds `source` anyway: a kernel that reads the source
  // can recompute the value and save reading it too. The source lists the node among its `derived`.
  NodePtr expression;
  Node* source = nullptr;
  c10::SmallVector<Node*, 1> derived;
  // The longest chain of pending nodes below; an upper bound once some of them are stored.
  int depth = 0;
  // How many cells hold this node, and how many cached constants were made from it.
  int cells = 0, constants = 0;
  // How many kernels computed the value without storing it.
  int times_computed = 0;
  // How many ops have read a part of it while it was pending.
  int slices = 0;
  // Its number in the last Graph that met it.
  int number = 0;
  uint64_t numbered_in = 0;
  // The newest forward pass that the value descends from.
  Pass pass = 0;
  // The count of `synchronisations` when it last became a buffer.
  int64_t stored_at = 0;
  // No element is larger than this. Where it is finite, none is a NaN either.
  double magnitude = std::numeric_limits<double>::infinity();
  // A hint that the value comes from data in a hidden layout.
  bool rearranged = false;
  // A hint that the value is an affine function of a pending convolution.
  bool foldable = false;
  // Whether it has a reciprocal square root in it, as a norm's scale does.
  bool from_rsqrt = false;
  // Whether a pending convolution may be found below.
  bool awaits_convolution = false;
  // Whether it is a sum over outer dimensions, or a few ops of that size away from one. Such a value keeps
  // far larger ones alive, so it stays pending only until the next op that runs.
  bool waits = false;
  // Whether a flush tried to compute it and could not.
  bool failed = false;
  Backoff backoff;
};

// The bytes of all buffers, and of those that no cell holds: an upper bound on what only pending values keep
// alive.
inline int64_t buffer_bytes = 0, unowned_bytes = 0;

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

at::Tensor make_tensor(c10::Storage storage, ScalarType dtype, Strided geometry, int64_t offset);
at::Tensor restride(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides);

// Contiguous, but with a stride in a size-1 dimension that a backend could misread or take for another
// format.
bool has_odd_contiguous_strides(const at::Tensor& tensor);

// The same memory without its write barrier, for an op that only reads but might ask for a writable pointer.
c10::Storage unguarded(const c10::Storage& storage);
// A tensor to read a located value through.
at::Tensor tensor_at(const Location& location, IntArrayRef sizes);

} // namespace eagerlayout
