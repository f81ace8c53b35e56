#include "eval/batch.h"

#include "device/queue.h"
#include "device/streams.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

// A batch's inputs and outputs are all alive at once. Beyond this, one more launch costs next to nothing.
constexpr int64_t kMaxNewBytes = 64 << 20;

} // namespace

Batch::~Batch() {
  clear();
}

void Batch::clear() {
  for (const Output& output : outputs_) {
    output.node->is_batched = false;
  }
  launches_.clear();
  outputs_.clear();
  used_.reset();
  indexed_ = new_bytes_ = 0;
}

bool Batch::must_finish_before(const GraphKey& graph, const Policy& policy) const {
  return !launches_.empty() &&
      (&policy != policy_ || &graph[0].lane != &outputs_[0].node->lane || new_bytes_ > kMaxNewBytes ||
       graph.key.empty() || std::ranges::any_of(graph.nodes(), &Node::is_batched));
}

bool Batch::must_finish_before(const FusionPlan& plan, const GraphKey& graph, const Demand& demand) {
  if (launches_.empty()) {
    return false;
  }
  const auto is_used = [&](const c10::Storage& storage) {
    auto& used = used_ ? *used_ : used_.emplace();
    for (; indexed_ < launches_.size(); ++indexed_) {
      for (const KernelArguments::Pointer& pointer : launches_[indexed_].arguments.pointers) {
        used.insert(pointer.storage);
      }
    }
    return used.count(storage.unsafeGetStorageImpl()) > 0;
  };
  const auto is_used_donor = [&](const FusionPlan::Donor& donor) {
    const Node& buffer = graph[donor.node];
    return buffer.is_private() && buffer.owners == donor.readers && is_used(buffer.storage);
  };
  return std::ranges::any_of(plan.donors, is_used_donor) ||
      std::ranges::any_of(demand.roots, [&](const Root& root) {
           return root.destination && is_used(root.destination->storage);
         });
}

void Batch::add(const FusionPlan& plan, const GraphKey& graph, const Demand& demand, const Policy& policy) {
  c10::SmallVector<c10::Storage, 8> buffers(plan.outputs.size());
  int64_t bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (plan.outputs[i].root < 0) {
      buffers[i] = plan.storage_for(i, graph);
      new_bytes_ += plan.outputs[i].bytes;
    }
    bytes += plan.outputs[i].bytes;
  }
  policy_ = &policy;
  const size_t first_launch = launches_.size();
  for (const FusionPlan::Part& part : plan.parts) {
    KernelArguments& arguments =
        launches_.emplace_back(part.slot, part.extents, std::exchange(bytes, 0)).arguments;
    part.bind(graph, arguments);
    for (size_t i = 0; i < buffers.size(); ++i) {
      const size_t position = part.output_positions[i];
      if (buffers[i]) {
        arguments.pointers.push_back({buffers[i].unsafeGetStorageImpl(), nullptr, position, true});
      } else {
        arguments.bind(position, *demand.roots[plan.outputs[i].root].destination, /*is_written=*/true);
      }
    }
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    const FusionPlan::Output& output = plan.outputs[i];
    BorrowedStorage* written =
        !buffers[i] && demand.are_pending_writes ? demand.roots[output.root].destination->borrowed : nullptr;
    graph[output.node].is_batched = true;
    outputs_.push_back(
        {NodePtr(&graph[output.node]),
         std::move(buffers[i]),
         output.strides,
         written,
         first_launch,
         plan.parts.size()});
  }
}

bool Batch::finish() {
  if (launches_.empty()) {
    return false;
  }
  const auto store_outputs = c10::make_scope_exit([&] {
    for (Output& output : outputs_) {
      if (!std::ranges::all_of(
              std::span(&launches_[output.first_launch], output.launches), &Launch::is_made)) {
        continue;
      }
      if (output.written) {
        finish_write(*output.written);
      } else if (output.storage) {
        output.node->become_buffer(std::move(output.storage), output.strides, 0);
      }
    }
    clear();
  });
  // While a CPU kernel runs, another thread may give a shared input's node other memory.
  c10::SmallVector<c10::intrusive_ptr<c10::StorageImpl>, 16> in_use;
  if (launches_[0].slot->device.is_cpu()) {
    for (const Launch& launch : launches_) {
      for (const KernelArguments::Pointer& pointer : launch.arguments.pointers) {
        in_use.push_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(pointer.storage));
      }
    }
  }
  const QueueScope on_queue(outputs_[0].node->lane);
  launch_together({launches_.data(), launches_.size()}, *policy_);
  return true;
}

} // namespace eagerlayout
