#include "eval/weight_refresh.h"

#include "base/tensors.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/evaluate.h"
#include "fusion/demand.h"
#include "fusion/plan.h"

namespace eagerlayout {
namespace {

// A weight may be computed ahead for passes that do not use it, like the head after a recurrent layer. After
// more than kMaxSurplus wasted computations, it is computed only on demand for its next kRefusals uses.
constexpr int kMaxSurplus = 16;
constexpr int kRefusals = 256;
// Passes interleave, as a text encoder's and a time embedding's do in a U-Net. This many of the newest stay
// open.
constexpr Pass kOpenPasses = 64;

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

} // namespace

// The weights that followed one leading weight in earlier passes. They are computed ahead, in batched
// launches, whenever a pass begins with that weight.
class RefreshedWeight::Followers {
 public:
  static std::weak_ptr<Followers>& of_pass(Pass pass) {
    return immortal<std::array<std::weak_ptr<Followers>, kOpenPasses>>()[pass % kOpenPasses];
  }

  void add(const std::shared_ptr<RefreshedWeight>& weight) {
    const auto is_it = [&](const std::weak_ptr<RefreshedWeight>& member) { return member.lock() == weight; };
    if (weight->launch_ && --weight->refusals_left_ < 0 && std::ranges::none_of(members_, is_it)) {
      weight->refusals_left_ = weight->surplus_ = 0;
      members_.push_back(weight);
    }
  }

  // A weight on another device, or whose kernel is compiling, is left to be computed on demand.
  void compute(Pass pass, c10::Device device, const Policy& policy) {
    // Hold the weights until the end, since a finalizer that drops them may run in between.
    std::vector<std::shared_ptr<RefreshedWeight>> weights;
    weights.reserve(members_.size());
    std::erase_if(members_, [&](const std::weak_ptr<RefreshedWeight>& member) {
      std::shared_ptr<RefreshedWeight> weight = member.lock();
      if (weight && weight->surplus_ > kMaxSurplus) {
        weight->refusals_left_ = kRefusals;
      } else if (weight && weight->launch_ && !weight->has_moved()) {
        weights.push_back(std::move(weight));
        return false;
      }
      return true;
    });
    std::erase_if(weights, [&](const std::shared_ptr<RefreshedWeight>& weight) {
      if (weight->make_result_private()) {
        weight->plan(policy);
      }
      return weight->expression_->device != device || !weight->launch_ ||
          !kernel_of(weight->launch_->slot, policy);
    });
    std::vector<Launch> launches;
    launches.reserve(weights.size());
    for (const std::shared_ptr<RefreshedWeight>& weight : weights) {
      launches.push_back(*weight->launch_);
    }
    const QueueScope on_queue(device);
    launch_together(launches, policy);
    for (const std::shared_ptr<RefreshedWeight>& weight : weights) {
      weight->computed_in_ = pass;
      ++weight->surplus_;
    }
  }

 private:
  std::vector<std::weak_ptr<RefreshedWeight>> members_;
};

RefreshedWeight::RefreshedWeight(Node& value, IntArrayRef strides)
    : expression_(GraphCopier().copy(value)), strides_(strides) {}

// Allocates a new `result_` if there is none, or if a user's tensor or an op on another thread still holds
// the last one. Returns whether it did.
bool RefreshedWeight::make_result_private() {
  if (result_.defined() && result_.storage().use_count() == 1) {
    return false;
  }
  const QueueScope on_queue(expression_->device);
  c10::Storage memory = Queue::of(expression_->device).allocate(expression_->bytes());
  result_ = make_tensor(std::move(memory), expression_->dtype, {expression_->sizes, strides_}, 0);
  computed_in_ = 0;
  launch_.reset();
  return true;
}

void RefreshedWeight::plan(const Policy& policy) {
  launch_.reset();
  operands_.clear();
  for_each_buffer(*expression_, [&](const Node& buffer) {
    operands_.emplace_back(&buffer, buffer.storage.getWeakStorageImpl());
  });
  const Operand destination = private_operand(result_);
  const Root root{expression_, std::nullopt, &destination};
  const Demand demand{.roots = root};
  GraphKey graph(demand, policy);
  const std::shared_ptr<const FusionPlan> plan = find_plan(graph, demand, policy);
  if (plan->parts.size() == 1 && plan->outputs.size() == 1) {
    const FusionPlan::Part& part = plan->parts[0];
    KernelArguments& arguments = launch_.emplace(part.slot, part.extents, expression_->bytes()).arguments;
    part.bind(graph, arguments);
    arguments.bind(part.output_positions[0], destination, /*is_written=*/true);
  }
}

bool RefreshedWeight::has_moved() const {
  return std::ranges::any_of(operands_, [](const auto& each) {
    return each.first->storage.unsafeGetStorageImpl() != each.second._unsafe_get_target();
  });
}

void RefreshedWeight::compute(const Policy& policy) {
  const bool is_new = make_result_private();
  const Operand destination = private_operand(result_);
  const Root root{GraphCopier().copy(*expression_), std::nullopt, &destination};
  evaluate({.roots = root}, policy);
  if (is_new || has_moved()) {
    plan(policy);
  }
  computed_in_ = newest_pass;
}

const at::Tensor&
RefreshedWeight::use(const std::shared_ptr<RefreshedWeight>& self, Pass& pass, const Policy& policy) {
  const bool is_open = pass >= first_open_pass && pass + kOpenPasses > newest_pass && pass > self->used_in_;
  std::shared_ptr<Followers> followers = is_open ? Followers::of_pass(pass).lock() : nullptr;
  if (!followers) {
    pass = ++newest_pass;
    if (!self->followers_) {
      self->followers_ = std::make_shared<Followers>();
    }
    Followers::of_pass(pass) = followers = self->followers_;
    followers->compute(pass, self->expression_->device, policy);
  }
  if (self->computed_in_ < pass) {
    self->compute(policy);
    followers->add(self);
  }
  self->used_in_ = pass;
  self->surplus_ = std::max(self->surplus_ - 1, 0);
  return self->result_;
}

void end_forward_pass() {
  first_open_pass = newest_pass + 1;
}

} // namespace eagerlayout
