// The few CUDA driver calls that launching needs. libcuda is opened at run time, so building needs no
// toolkit.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Whether torch's GPUs are NVIDIA's. Nothing else here may be used if they are not.
bool has_driver();

// While any thread captures a CUDA graph, the driver forbids all threads to allocate, load a module or wait
// for an event. This lifts that for one thread, for a scope.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_;
};

// Whether this thread's current context is not its GPU's primary context: a green context, for example. Such
// a context has a default stream of its own.
bool in_foreign_context();

struct Function {
  void* handle = nullptr;
  // How many thread blocks one multiprocessor can run at once.
  int occupancy = 0;
};

// One GPU's primary context, the one that torch uses.
class Gpu {
 public:
  static Gpu& get(c10::DeviceIndex index);

  // The module stays loaded for good, since launches may still be queued.
  Function load(const std::string& cubin, const std::string& name, int warps, int shared_bytes);
  void launch(
      void* stream,
      void* function,
      std::array<int64_t, 2> grid,
      int warps,
      int shared_bytes,
      void** parameters);
  // Copies in stream order. `words` may be freed on return. Up to 64 KiB, the host does not wait for the
  // stream.
  void upload(void* stream, uintptr_t address, IntArrayRef words);
  // Allocates memory that is never freed. It bypasses torch's allocator, which could place it in one of the
  // program's memory pools.
  uintptr_t allocate(size_t bytes);
  uint64_t capture_of(void* stream);
  // Sets memory to zero, in stream order.
  void clear(void* stream, uintptr_t address, size_t bytes);

  // Makes the primary context current for a scope.
  class Current {
   public:
    explicit Current(const Gpu& gpu);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    bool pushed_ = false;
  };

  int multiprocessors = 0;

 private:
  explicit Gpu(c10::DeviceIndex index);
  void upload_by_kernel(void* stream, uintptr_t address, IntArrayRef words);

  void* context_ = nullptr;
  std::once_flag has_upload_kernel_;
  void* upload_kernel_ = nullptr;
};

} // namespace eagerlayout
