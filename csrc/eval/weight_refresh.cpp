#include "eval/weight_refresh.h"

#include "base/tensors.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/evaluate.h"
#include "fusion/demand.h"
#include "fusion/kernel_graph.h"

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
    const auto is_it = [&](const Member& member) { return member.weight.lock() == weight; };
    if (weight->launch_ && --weight->refusals_left_ < 0 && std::ranges::none_of(members_, is_it)) {
      weight->refusals_left_ = weight->surplus_ = 0;
      members_.push_back({weight});
    }
  }

  void compute(Pass pass, const Policy& policy) {
    // Hold the weights until the end, since a finalizer that drops them may run in between.
    std::vector<std::shared_ptr<RefreshedWeight>> weights;
    weights.reserve(members_.size());
    std::erase_if(members_, [&](const Member& member) {
      std::shared_ptr<RefreshedWeight> weight = member.weight.lock();
      if (weight && weight->surplus_ > kMaxSurplus) {
        weight->refusals_left_ = kRefusals;
      } else if (weight && weight->launch_ && !weight->has_moved()) {
        weights.push_back(std::move(weight));
        return false;
      }
      is_grouped_ = false;
      return true;
    });
    for (size_t member = 0; member < weights.size(); ++member) {
      RefreshedWeight& weight = *weights[member];
      if (weight.make_result_private()) {
        weight.plan(policy);
      }
      is_grouped_ &= std::exchange(members_[member].version, weight.version_) == weight.version_;
    }
    if (!is_grouped_) {
      regroup(weights, policy);
      is_grouped_ = true;
    }
    for (Group& group : groups_) {
      const QueueScope on_queue(weights[group.members[0]]->expression_->device);
      if (group.batch.run(policy)) {
        for (size_t member : group.members) {
          weights[member]->computed_in_ = pass;
          ++weights[member]->surplus_;
        }
      }
    }
  }

 private:
  struct Member {
    std::weak_ptr<RefreshedWeight> weight;
    int64_t version = -1;
  };
  struct Group {
    BatchedLaunch batch;
    std::vector<size_t> members;
  };

  // A weight that shares its kernel with no other is left to be computed on demand.
  void regroup(const std::vector<std::shared_ptr<RefreshedWeight>>& weights, const Policy& policy) {
    groups_.clear();
    ska::flat_hash_map<const KernelSlot*, std::vector<size_t>> by_slot;
    for (size_t member = 0; member < weights.size(); ++member) {
      if (const std::optional<Launch>& launch = weights[member]->launch_) {
        by_slot[launch->slot.get()].push_back(member);
      }
    }
    for (auto& [slot, members] : by_slot) {
      if (members.size() > 1) {
        std::vector<Launch> launches;
        for (size_t member : members) {
          launches.push_back(*weights[member]->launch_);
        }
        groups_.push_back({BatchedLaunch(std::move(launches), policy), std::move(members)});
      }
    }
  }

  std::vector<Member> members_;
  std::vector<Group> groups_;
  // Whether `groups_` matches the members' current launches.
  bool is_grouped_ = false;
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
  Queue& queue = Queue::of(expression_->device);
  c10::Storage memory = queue.allocate(expression_->bytes());
  // A batched launch needs the address.
  queue.resolve(*memory.unsafeGetStorageImpl());
  result_ = make_tensor(std::move(memory), expression_->dtype, {expression_->sizes, strides_}, 0);
  computed_in_ = 0;
  launch_.reset();
  return true;
}

void RefreshedWeight::plan(const Policy& policy) {
  launch_ = plan_launch(expression_, result_, policy);
  ++version_;
  operands_.clear();
  for_each_buffer(
      *expression_, [&](const Node& buffer) { operands_.emplace_back(&buffer, buffer.storage.data()); });
}

bool RefreshedWeight::has_moved() const {
  return std::ranges::any_of(
      operands_, [](const auto& each) { return each.first->storage.data() != each.second; });
}

void RefreshedWeight::compute(const Policy& policy) {
  const bool is_new = make_result_private();
  const Root root{GraphCopier().copy(*expression_), std::nullopt, &result_, /*is_private=*/true};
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
    followers->compute(pass, policy);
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
