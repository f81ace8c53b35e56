#include "eval/multi_tensor.h"

#include "base/key_map.h"
#include "base/report.h"
#include "base/state.h"
#include "device/grid.h"
#include "device/lane.h"
#include "eval/kernel_launch.h"

namespace eagerlayout {
namespace {

// Fewer launches are not worth a copy to the device, nor another kernel to compile.
constexpr size_t kMinRows = 3;
// Must equal MAX_ROWS in eagerlayout/codegen/triton/multi_tensor.py.
constexpr size_t kMaxRows = 256;
// Split reductions of unequal sizes cannot fill one wave of thread blocks evenly, so they aim for several.
constexpr double kWaves = 3;

using Group = c10::SmallVector<Launch*, 8>;

const Kernel* multi_tensor_kernel(const KernelSlot& single, const Policy& policy) {
  if (single.backend != Backend::Triton || single.kernel.load()->sums_rows) {
    return nullptr;
  }
  Key key{static_cast<int64_t>(KernelKind::Batch)};
  key.append(single.key.begin(), single.key.end());
  return kernel_of(find_kernel_slot(key, single.device, policy), policy);
}

class Table {
 public:
  Table(const Kernel& kernel, c10::Device device) : kernel_(kernel), device_(device) {}

  // Returns false, with nothing done, if the launch does not fit beside the earlier ones.
  bool add(const Launch& launch, double share) {
    KernelArguments row = launch.arguments;
    const auto [across, down] = choose_grid(kernel_, launch.extents, row.words, device_, share);
    int64_t counter_bytes = 0, partial_bytes = 0;
    if (kernel_.partials > 0) {
      const auto aligned = [](int64_t bytes) { return divide_up(bytes, kVectorBytes) * kVectorBytes; };
      counter_bytes = aligned(across * sizeof(int32_t));
      partial_bytes = aligned(kernel_.partials * down * launch.extents.x * sizeof(double));
      row.words.end()[-2] += counter_bytes_;
      row.words.end()[-1] += partial_bytes_;
    }
    const int64_t bytes = (starts_.size() + 1) * (row.words.size() + 3) * sizeof(int64_t);
    if (starts_.size() == kMaxRows || bytes > Workspace::kTableBytes ||
        counter_bytes_ + counter_bytes > Workspace::kCounterBytes ||
        partial_bytes_ + partial_bytes > Workspace::kPartialBytes ||
        thread_blocks_ + across * down > std::numeric_limits<int32_t>::max()) {
      return false;
    }
    starts_.push_back(thread_blocks_);
    rows_.words.append({across, down});
    rows_.append(row);
    thread_blocks_ += across * down;
    counter_bytes_ += counter_bytes;
    partial_bytes_ += partial_bytes;
    return true;
  }

  void launch(const Policy& policy) const {
    KernelArguments arguments{{Lane::current(device_).workspace().table, std::ssize(starts_)}};
    arguments.words.append(starts_);
    arguments.append(rows_);
    eagerlayout::launch(kernel_, {}, {thread_blocks_, 1}, arguments, device_, policy);
    counters.fused_ops += kernel_.ops * (std::ssize(starts_) - 1);
  }

 private:
  const Kernel& kernel_;
  const c10::Device device_;
  Arguments starts_;
  KernelArguments rows_;
  int64_t thread_blocks_ = 0, counter_bytes_ = 0, partial_bytes_ = 0;
};

void note_made(c10::ArrayRef<Launch*> launches, const Kernel& kernel) {
  int64_t bytes = 0;
  for (Launch* each : launches) {
    each->is_made = true;
    bytes += each->bytes;
  }
  if (process.reporting) {
    report("fusion", kernel.name, bytes);
  }
}

void launch_as_tables(const Kernel& kernel, const Group& group, const Policy& policy) {
  double elements = 0;
  for (const Launch* each : group) {
    elements += each->extents.x * each->extents.r;
  }
  for (auto next = group.begin(); next != group.end();) {
    Table table(kernel, group[0]->slot->device);
    const auto first = next;
    for (; next != group.end(); ++next) {
      const double share = kWaves * (*next)->extents.x * (*next)->extents.r / elements;
      // A kernel without partial results gives every tile a thread block.
      if (!table.add(**next, kernel.partials > 0 ? share : 1)) {
        break;
      }
    }
    table.launch(policy);
    note_made({first, next}, kernel);
  }
}

} // namespace

void launch_together(std::span<Launch> launches, const Policy& policy) {
  c10::SmallVector<std::pair<Group, const Kernel*>, 4> groups;
  for (Launch& each : launches) {
    const auto found =
        std::ranges::find(groups, each.slot, [](const auto& group) { return group.first[0]->slot; });
    (found == groups.end() ? groups.emplace_back() : *found).first.push_back(&each);
  }
  for (auto& [group, kernel] : groups) {
    kernel = group.size() >= kMinRows ? multi_tensor_kernel(*group[0]->slot, policy) : nullptr;
  }
  for (const auto& [group, kernel] : groups) {
    if (kernel) {
      launch_as_tables(*kernel, group, policy);
      continue;
    }
    for (Launch* each : group) {
      const Kernel& own = *each->slot->kernel;
      launch(own, each->extents, each->arguments, each->slot->device, policy);
      note_made(each, own);
    }
  }
}

} // namespace eagerlayout
