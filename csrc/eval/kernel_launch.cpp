#include "eval/kernel_launch.h"

#include "device/cpu_kernel.h"
#include "device/grid.h"
#include "device/queue.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

using Pointer = KernelArguments::Pointer;

bool can_queue(const Pointer& pointer) {
  return !pointer.borrowed ||
      (pointer.is_written ? hook_for_queued_write(*pointer.destination, *pointer.borrowed)
                          : can_protect(*pointer.borrowed, *pointer.storage));
}

void enqueue(const Kernel& kernel, Grid grid, const KernelArguments& arguments, Queue& queue) {
  Command& command = queue.prepare();
  command.kernel = &kernel;
  command.function = kernel.handle_on(queue.stream.device());
  command.grid = grid;
  command.arguments.append(arguments.words.begin(), arguments.words.end());
  for (const Pointer& pointer : arguments.pointers) {
    add_operand(command, queue, *pointer.storage, pointer.borrowed, pointer.position, pointer.is_written);
  }
  queue.publish();
}

// The kernel may release the Lock, and another thread may then give a shared input's node other memory. So
// this holds the storages until the kernel returns.
void run_on_cpu(const Kernel& kernel, Extents extents, KernelArguments& arguments, const Queue& queue) {
  c10::SmallVector<c10::intrusive_ptr<c10::StorageImpl>, 16> in_use;
  for (const Pointer& pointer : arguments.pointers) {
    in_use.push_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(pointer.storage));
  }
  resolve_pointers(arguments, c10::kCPU);
  const int64_t bytes = extents.x * extents.r * sizeof(float);
  queue.issue(LibraryCall{[&] { run_cpu_kernel(kernel, arguments.words); }, bytes});
}

} // namespace

void resolve_pointers(KernelArguments& arguments, c10::Device device) {
  Queue& queue = Queue::of(device);
  for (const Pointer& pointer : arguments.pointers) {
    if (!pointer.borrowed) {
      queue.resolve(*pointer.storage);
    } else if (pointer.is_written) {
      queue.wait_for(pointer.borrowed->last_use, "a queued command's input is about to change");
    } else {
      queue.wait_for(pointer.borrowed->last_write, "a tensor was read after a write in place");
    }
    arguments.words[pointer.position] += reinterpret_cast<int64_t>(pointer.storage->data());
  }
  arguments.pointers.clear();
}

void note_launch(const Kernel& kernel, const Arguments& words) {
  TORCH_INTERNAL_ASSERT(
      std::ssize(words) == kernel.parameters,
      "eagerlayout: ",
      kernel.name,
      " takes ",
      kernel.parameters,
      " arguments, but got ",
      words.size());
  ++counters.launches;
  counters.fused_ops += kernel.ops;
}

void launch(
    const Kernel& kernel,
    Extents extents,
    KernelArguments& arguments,
    c10::Device device,
    const Policy& policy) {
  const Grid grid = choose_grid(kernel, extents, arguments.words, device);
  note_launch(kernel, arguments.words);
  const ProfiledRange range(kernel.name);
  Queue& queue = Queue::of(device);
  if (queue.accepts_commands(policy) && std::ranges::all_of(arguments.pointers, can_queue)) {
    enqueue(kernel, grid, arguments, queue);
  } else if (kernel.cpu_function) {
    run_on_cpu(kernel, extents, arguments, queue);
  } else {
    resolve_pointers(arguments, device);
    queue.issue(kernel, grid, arguments.words);
  }
}

} // namespace eagerlayout
