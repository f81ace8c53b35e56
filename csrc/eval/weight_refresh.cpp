#include "eval/weight_refresh.h"

#include "base/tensors.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/evaluate.h"
#include "fusion/demand.h"
#include "fusion/plan.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

// A weight may be computed ahead for passes that do not use it, like the head after a recurrent layer. After
// more than kMaxSurplus wasted computations, it is computed only on demand for its next kRefusals uses.
constexpr int kMaxSurplus = 16;
constexpr int kRefusals = 256;
// Passes interleave, as a text encoder's and a time embedding's do in a U-Net. This many of the newest stay
// open.
constexpr Pass kOpenPasses = 64;

// Threads beyond this many take buffers from one another.
constexpr size_t kMaxReplicas = 16;

std::atomic<Pass> newest_pass = 0;
thread_local Pass first_open_pass = 1;

template <class Visit>
void for_each_buffer(const Node& node, Visit visit) {
  if (node.is_buffer()) {
    visit(node);
  }
  for (const NodePtr& input : node.inputs) {
    for_each_buffer(*input, visit);
  }
}

// Null for another lane's private buffer.
NodePtr on_current_lane(Node& buffer) {
  return is_current(buffer.lane) ? NodePtr(&buffer) : buffer.borrowed ? borrow_again(buffer) : NodePtr();
}

struct CapturedWeights {
  // The weights that have a replica in an open capture.
  std::vector<std::weak_ptr<RefreshedWeight>> all;
  // What such a replica reads, until it is used.
  struct Unused {
    const Lane* lane;
    std::weak_ptr<const void> replica;
    c10::Storage storage;
  };
  std::vector<Unused> unused;
};

} // namespace

// The weight's buffer on one lane.
class RefreshedWeight::Replica {
 public:
  Replica(NodePtr expression, IntArrayRef strides)
      : expression(std::move(expression)), strides_(strides), generation_(lane().generation) {}

  Lane& lane() const {
    return expression->lane;
  }
  bool serves(const Lane& current) const {
    return &lane() == &current && generation_ == current.generation && !has_moved();
  }

  // Sets `launch` if it can, without making it.
  void prepare(const Policy& policy) {
    if (make_result_private()) {
      plan(policy);
    }
  }

  void compute(const Policy& policy) {
    const bool is_new = make_result_private();
    const Operand destination = private_operand(result);
    const Root root{GraphCopier().copy(*expression), std::nullopt, &destination};
    evaluate({.roots = root}, policy);
    if (is_new) {
      plan(policy);
    }
    computed_in = newest_pass;
  }

  const NodePtr expression;
  at::Tensor result;
  // Empty unless one kernel with one output does all the work.
  std::optional<Launch> launch;
  Pass computed_in = 0, used_in = 0;

 private:
  // Allocates a new `result` if there is none, or if a user's tensor or an op on another thread still holds
  // the last one. Returns whether it did.
  bool make_result_private() {
    if (result.defined() && result.storage().use_count() == 1) {
      return false;
    }
    const QueueScope on_queue(lane());
    c10::Storage memory = Queue::of(expression->device).allocate(expression->bytes());
    result = make_tensor(std::move(memory), expression->dtype, {expression->sizes, strides_}, 0);
    computed_in = 0;
    launch.reset();
    operands_.clear();
    for_each_buffer(*expression, [&](const Node& buffer) {
      operands_.emplace_back(&buffer, buffer.storage.getWeakStorageImpl());
    });
    return true;
  }

  void plan(const Policy& policy) {
    const Operand destination = private_operand(result);
    const Root root{expression, std::nullopt, &destination};
    const Demand demand{.roots = root};
    GraphKey graph(demand, policy);
    const std::shared_ptr<const FusionPlan> plan = find_plan(graph, demand, policy);
    if (plan->parts.size() == 1 && plan->outputs.size() == 1) {
      const FusionPlan::Part& part = plan->parts[0];
      KernelArguments& arguments = launch.emplace(part.slot, part.extents, expression->bytes()).arguments;
      part.bind(graph, arguments);
      arguments.bind(part.output_positions[0], destination, /*is_written=*/true);
    }
  }

  bool has_moved() const {
    return std::ranges::any_of(operands_, [](const auto& each) {
      return each.first->storage.unsafeGetStorageImpl() != each.second._unsafe_get_target();
    });
  }

  const Dims strides_;
  const int64_t generation_;
  // The buffers that `launch` reads, and their storages.
  c10::SmallVector<std::pair<const Node*, c10::weak_intrusive_ptr<c10::StorageImpl>>, 4> operands_;
};

// The weights that followed one leading weight in earlier passes. They are computed ahead, in batched
// launches, whenever a pass begins with that weight.
class RefreshedWeight::Followers {
 public:
  static std::weak_ptr<Followers>& of_pass(Pass pass) {
    return immortal<std::array<std::weak_ptr<Followers>, kOpenPasses>>()[pass % kOpenPasses];
  }

  void add(const std::shared_ptr<RefreshedWeight>& weight) {
    const auto is_it = [&](const std::weak_ptr<RefreshedWeight>& member) { return member.lock() == weight; };
    if (weight->is_one_launch_ && --weight->refusals_left_ < 0 && std::ranges::none_of(members_, is_it)) {
      weight->refusals_left_ = weight->surplus_ = 0;
      members_.push_back(weight);
    }
  }

  // A weight on another device, or whose kernel is compiling, is left to be computed on demand.
  void compute(Pass pass, Lane& lane, const Policy& policy) {
    // Hold the weights until the end, since a finalizer that drops them may run in between.
    std::vector<std::shared_ptr<RefreshedWeight>> weights;
    weights.reserve(members_.size());
    std::erase_if(members_, [&](const std::weak_ptr<RefreshedWeight>& member) {
      std::shared_ptr<RefreshedWeight> weight = member.lock();
      if (weight && weight->surplus_ > kMaxSurplus) {
        weight->refusals_left_ = kRefusals;
      } else if (weight && weight->is_one_launch_) {
        weights.push_back(std::move(weight));
        return false;
      }
      return true;
    });
    const QueueScope on_queue(lane);
    std::vector<std::shared_ptr<Replica>> replicas;
    std::vector<Launch> launches;
    replicas.reserve(weights.size());
    launches.reserve(weights.size());
    for (const std::shared_ptr<RefreshedWeight>& weight : weights) {
      std::shared_ptr<Replica> replica =
          weight->expression_->device == lane.device() ? replica_here(weight) : nullptr;
      if (replica) {
        replica->prepare(policy);
      }
      if (replica && replica->launch && kernel_of(replica->launch->slot, policy)) {
        if (lane.capture && replica->used_in == 0) {
          for_each_buffer(*replica->expression, [&](const Node& buffer) {
            immortal<CapturedWeights>().unused.push_back({&lane, replica, buffer.storage});
          });
        }
        ++weight->surplus_;
        launches.push_back(*replica->launch);
        replicas.push_back(std::move(replica));
      }
    }
    launch_together(launches, policy);
    for (const std::shared_ptr<Replica>& replica : replicas) {
      replica->computed_in = pass;
    }
  }

 private:
  std::vector<std::weak_ptr<RefreshedWeight>> members_;
};

RefreshedWeight::RefreshedWeight(Node& value, IntArrayRef strides)
    : expression_(GraphCopier().copy(value)), strides_(strides) {}

std::shared_ptr<RefreshedWeight::Replica> RefreshedWeight::replica_here(
    const std::shared_ptr<RefreshedWeight>& self) {
  const Lane& lane = Lane::current(self->expression_->device);
  std::vector<std::shared_ptr<Replica>>& replicas = self->replicas_;
  for (const std::shared_ptr<Replica>& replica : replicas) {
    if (replica->serves(lane)) {
      return replica;
    }
  }
  NodePtr expression = GraphCopier(on_current_lane).copy(*self->expression_);
  if (!expression) {
    return nullptr;
  }
  // A thread that has moved to this stream is done with its last one.
  std::erase_if(replicas, [&](const std::shared_ptr<Replica>& replica) {
    return &replica->lane() == &lane || (replica->lane().thread == lane.thread && !replica->lane().capture);
  });
  if (replicas.size() >= kMaxReplicas && !replicas[0]->lane().capture) {
    replicas.erase(replicas.begin());
  }
  if (lane.capture) {
    immortal<CapturedWeights>().all.push_back(self);
  }
  return replicas.emplace_back(std::make_shared<Replica>(std::move(expression), self->strides_));
}

c10::Storage
RefreshedWeight::use(const std::shared_ptr<RefreshedWeight>& self, Pass& pass, const Policy& policy) {
  const std::shared_ptr<Replica> replica = replica_here(self);
  TORCH_INTERNAL_ASSERT(replica);
  const bool is_open = pass >= first_open_pass && pass + kOpenPasses > newest_pass && pass > replica->used_in;
  std::shared_ptr<Followers> followers = is_open ? Followers::of_pass(pass).lock() : nullptr;
  if (!followers) {
    pass = ++newest_pass;
    if (!self->followers_) {
      self->followers_ = std::make_shared<Followers>();
    }
    Followers::of_pass(pass) = followers = self->followers_;
    followers->compute(pass, replica->lane(), policy);
  }
  if (replica->computed_in < pass) {
    replica->compute(policy);
    self->is_one_launch_ = replica->launch.has_value();
    followers->add(self);
  }
  if (replica->lane().capture) {
    std::erase_if(
        immortal<CapturedWeights>().unused, [&](const auto& each) { return each.replica.lock() == replica; });
  }
  replica->used_in = pass;
  self->surplus_ = std::max(self->surplus_ - 1, 0);
  return replica->result.storage();
}

void RefreshedWeight::forget_capture(const Lane& lane, std::vector<c10::Storage>& read_ahead) {
  std::erase_if(immortal<CapturedWeights>().unused, [&](const CapturedWeights::Unused& each) {
    if (each.lane == &lane) {
      read_ahead.push_back(each.storage);
    }
    return each.lane == &lane;
  });
  auto& captured = immortal<CapturedWeights>().all;
  for (const std::weak_ptr<RefreshedWeight>& member : std::exchange(captured, {})) {
    const std::shared_ptr<RefreshedWeight> weight = member.lock();
    if (!weight) {
      continue;
    }
    std::erase_if(weight->replicas_, [&](const auto& replica) { return &replica->lane() == &lane; });
    if (std::ranges::any_of(
            weight->replicas_, [](const auto& other) { return other->lane().capture != 0; })) {
      captured.push_back(weight);
    }
  }
}

void end_forward_pass() {
  first_open_pass = newest_pass + 1;
}

} // namespace eagerlayout
