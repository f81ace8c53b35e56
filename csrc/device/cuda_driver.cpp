#include "device/cuda_driver.h"

namespace eagerlayout {
namespace {

constexpr int kOutOfMemory = 2; // CUDA_ERROR_OUT_OF_MEMORY
constexpr int kMultiprocessorCount = 16; // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
constexpr int kMaxDynamicSharedBytes = 8; // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr unsigned kWarpSize = 32;

void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* address = library ? dlsym(library, name) : nullptr;
  TORCH_CHECK(address, "eagerlayout: ", name, " was not found in libcuda.so.1");
  return address;
}

template <class... Arguments>
void call(const char* name, void* function, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status != 0) {
    const char* text = "unknown error";
    reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(status, &text);
    TORCH_CHECK_WITH(OutOfMemoryError, status != kOutOfMemory, "CUDA out of memory in ", name);
    TORCH_CHECK(false, "CUDA error: ", text, " (in ", name, ")");
  }
}

// The arguments must have exactly the types of the driver's parameters.
#define DRIVER(name, ...)                         \
  do {                                            \
    static void* const function_ = symbol(#name); \
    call(#name, function_, __VA_ARGS__);          \
  } while (false)

} // namespace

bool has_driver() {
  static const bool is_nvidia = !at::detail::getCUDAHooks().hasROCM();
  return is_nvidia;
}

bool is_capturing(void* stream) {
  int status = 0;
  DRIVER(cuStreamIsCapturing, stream, &status);
  return status != 0;
}

bool in_foreign_context() {
  static thread_local void* known_primary = nullptr;
  void* current = nullptr;
  DRIVER(cuCtxGetCurrent, &current);
  if (!current || current == known_primary) {
    return false;
  }
  int device = 0;
  void* primary = nullptr;
  DRIVER(cuCtxGetDevice, &device);
  DRIVER(cuDevicePrimaryCtxRetain, &primary, device);
  DRIVER(cuDevicePrimaryCtxRelease_v2, device);
  known_primary = primary;
  return current != primary;
}

// A thread that has made no CUDA call yet has no current context.
Gpu::Current::Current(const Gpu& gpu) {
  void* current = nullptr;
  DRIVER(cuCtxGetCurrent, &current);
  if (current != gpu.context_) {
    DRIVER(cuCtxPushCurrent_v2, gpu.context_);
    pushed_ = true;
  }
}

Gpu::Current::~Current() {
  if (pushed_) {
    void* popped = nullptr;
    reinterpret_cast<int (*)(void**)>(symbol("cuCtxPopCurrent_v2"))(&popped);
  }
}

Gpu::Gpu(c10::DeviceIndex index) {
  int device = 0;
  DRIVER(cuDeviceGet, &device, static_cast<int>(index));
  DRIVER(cuDevicePrimaryCtxRetain, &context_, device);
  DRIVER(cuDeviceGetAttribute, &multiprocessors, kMultiprocessorCount, device);
}

Gpu& Gpu::get(c10::DeviceIndex index) {
  static std::array<Gpu*, std::numeric_limits<c10::DeviceIndex>::max() + 1> gpus{};
  if (!gpus[index]) {
    gpus[index] = new Gpu(index);
  }
  return *gpus[index];
}

Function Gpu::load(const std::string& cubin, const std::string& name, int warps, int shared_bytes) {
  const Current current(*this);
  void* module = nullptr;
  Function function;
  DRIVER(cuModuleLoadData, &module, cubin.data());
  DRIVER(cuModuleGetFunction, &function.handle, module, name.c_str());
  if (shared_bytes > kDefaultSharedBytes) {
    DRIVER(cuFuncSetAttribute, function.handle, kMaxDynamicSharedBytes, shared_bytes);
  }
  const int threads = kWarpSize * warps;
  const size_t shared = shared_bytes;
  DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &function.occupancy, function.handle, threads, shared);
  return function;
}

void Gpu::launch(
    void* stream,
    void* function,
    std::array<int64_t, 2> grid,
    int warps,
    int shared_bytes,
    void** parameters) {
  const Current current(*this);
  const unsigned x = grid[0], y = grid[1], threads = kWarpSize * warps, shared = shared_bytes;
  void* const none = nullptr;
  DRIVER(cuLaunchKernel, function, x, y, 1u, threads, 1u, 1u, shared, stream, parameters, none);
}

void Gpu::upload(void* stream, uintptr_t address, IntArrayRef words) {
  const Current current(*this);
  DRIVER(cuMemcpyHtoDAsync_v2, address, words.data(), words.size() * sizeof(int64_t), stream);
}

uintptr_t Gpu::allocate(size_t bytes) {
  const Current current(*this);
  uintptr_t address = 0;
  DRIVER(cuMemAlloc_v2, &address, bytes);
  DRIVER(cuMemsetD8_v2, address, static_cast<unsigned char>(0), bytes);
  return address;
}

} // namespace eagerlayout
