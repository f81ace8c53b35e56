#include "eval/kernel_launch.h"

#include "device/cpu_kernel.h"
#include "device/grid.h"
#include "device/queue.h"
#include "ir/stream_uses.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

using Pointer = KernelArguments::Pointer;

bool can_queue(const Pointer& pointer) {
  return !pointer.borrowed ||
      (can_protect(*pointer.borrowed, *pointer.storage) &&
       (!pointer.is_written || pointer.borrowed->read_hook));
}

void enqueue(const Kernel& kernel, Grid grid, const KernelArguments& arguments, Queue& queue) {
  Command& command = queue.prepare();
  command.kernel = &kernel;
  command.function = kernel.handle_on(queue.device);
  command.grid = grid;
  command.arguments.append(arguments.words.begin(), arguments.words.end());
  for (const Pointer& pointer : arguments.pointers) {
    add_operand(command, queue, *pointer.storage, pointer.borrowed, pointer.position, pointer.is_written);
  }
  queue.publish();
}

// The kernel may release the Lock, so the caller must hold the storages.
void run_on_cpu(const Kernel& kernel, Extents extents, KernelArguments& arguments, const Queue& queue) {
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
    if (pointer.borrowed) {
      note_use(*pointer.borrowed, Lane::current(device), pointer.is_written);
    }
    arguments.words[pointer.position] += reinterpret_cast<int64_t>(pointer.storage->data());
  }
  arguments.pointers.clear();
}

void launch(
    const Kernel& kernel,
    Extents extents,
    Grid grid,
    KernelArguments& arguments,
    c10::Device device,
    const Policy& policy) {
  TORCH_INTERNAL_ASSERT(
      std::ssize(arguments.words) == kernel.parameters || kernel.reads_table,
      "eagerlayout: ",
      kernel.name,
      " takes ",
      kernel.parameters,
      " arguments, but got ",
      arguments.words.size());
  ++counters.launches;
  counters.fused_ops += kernel.ops;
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

void launch(
    const Kernel& kernel,
    Extents extents,
    KernelArguments& arguments,
    c10::Device device,
    const Policy& policy) {
  launch(kernel, extents, choose_grid(kernel, extents, arguments.words, device), arguments, device, policy);
}

} // namespace eagerlayout
