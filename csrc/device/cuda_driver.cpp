#include "device/cuda_driver.h"

namespace eagerlayout {
namespace {

constexpr int kOutOfMemory = 2; // CUDA_ERROR_OUT_OF_MEMORY
constexpr int kMultiprocessorCount = 16; // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
constexpr int kMaxDynamicSharedBytes = 8; // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kCaptureInvalidated = 2; // CU_STREAM_CAPTURE_STATUS_INVALIDATED
constexpr int kRelaxedCapture = 2; // CU_STREAM_CAPTURE_MODE_RELAXED
constexpr unsigned kWarpSize = 32;

// upload(to, count, words) copies `count` words of its own parameters, which may take 4 KiB, with a thread
// for each.
constexpr size_t kWordsPerUpload = 480;
constexpr char kUploadKernel[] = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry upload(.param .u64 to, .param .u32 count, .param .align 8 .b8 words[3840]) {
  .reg .pred is_idle;
  .reg .u32 index, limit;
  .reg .u64 offset, pointer, word;
  mov.u32 index, %tid.x;
  ld.param.u32 limit, [count];
  setp.ge.u32 is_idle, index, limit;
  @is_idle ret;
  mul.wide.u32 offset, index, 8;
  mov.u64 pointer, words;
  add.u64 pointer, pointer, offset;
  ld.param.u64 word, [pointer];
  ld.param.u64 pointer, [to];
  add.u64 pointer, pointer, offset;
  st.global.u64 [pointer], word;
  ret;
})";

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

uint64_t Gpu::capture_of(void* stream) {
  const Current current(*this);
  int status = 0;
  uint64_t id = 0;
  void* const unwanted = nullptr;
  DRIVER(cuStreamGetCaptureInfo_v2, stream, &status, &id, unwanted, unwanted, unwanted);
  return status == kCaptureInvalidated ? std::numeric_limits<uint64_t>::max() : status != 0 ? id : 0;
}

RelaxedCapture::RelaxedCapture() : mode_(kRelaxedCapture) {
  if (has_driver()) {
    DRIVER(cuThreadExchangeStreamCaptureMode, &mode_);
  }
}

RelaxedCapture::~RelaxedCapture() {
  if (has_driver()) {
    reinterpret_cast<int (*)(int*)>(symbol("cuThreadExchangeStreamCaptureMode"))(&mode_);
  }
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
  static std::array<std::atomic<Gpu*>, std::numeric_limits<c10::DeviceIndex>::max() + 1> gpus{};
  return get_or_make(gpus[index], [&] { return new Gpu(index); });
}

Function Gpu::load(const std::string& cubin, const std::string& name, int warps, int shared_bytes) {
  const Current current(*this);
  const RelaxedCapture relaxed;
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
  // A graph would read the host's memory at each replay, but it keeps a copy of a kernel's parameters.
  if (stream && capture_of(stream)) {
    return upload_by_kernel(stream, address, words);
  }
  DRIVER(cuMemcpyHtoDAsync_v2, address, words.data(), words.size() * sizeof(int64_t), stream);
}

void Gpu::upload_by_kernel(void* stream, uintptr_t address, IntArrayRef words) {
  constexpr int kWarps = kWordsPerUpload / kWarpSize;
  std::call_once(
      has_upload_kernel_, [&] { upload_kernel_ = load(kUploadKernel, "upload", kWarps, 0).handle; });
  for (size_t first = 0; first < words.size(); first += kWordsPerUpload) {
    std::array<int64_t, kWordsPerUpload> part{};
    uintptr_t to = address + first * sizeof(int64_t);
    uint32_t count = std::min(kWordsPerUpload, words.size() - first);
    std::ranges::copy(words.slice(first, count), part.begin());
    void* parameters[] = {&to, &count, part.data()};
    launch(stream, upload_kernel_, {1, 1}, kWarps, 0, parameters);
  }
}

uintptr_t Gpu::allocate(size_t bytes) {
  const Current current(*this);
  const RelaxedCapture relaxed;
  uintptr_t address = 0;
  DRIVER(cuMemAlloc_v2, &address, bytes);
  return address;
}

void Gpu::clear(void* stream, uintptr_t address, size_t bytes) {
  const Current current(*this);
  DRIVER(cuMemsetD8Async, address, static_cast<unsigned char>(0), bytes, stream);
}

} // namespace eagerlayout
