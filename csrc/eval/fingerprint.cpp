#include "eval/fingerprint.h"

#include <ATen/EmptyTensor.h>

#include "base/parallel.h"

namespace eagerlayout {
namespace {

// Chunks are hashed independently, so that torch's threads can share the work.
constexpr int64_t kChunkBytes = 128 << 10;
constexpr int64_t kLineBytes = 64;
// The first digits of pi.
constexpr std::array<uint64_t, 4> kSalts{
    0x243f6a8885a308d3,
    0x13198a2e03707345,
    0xa4093822299f31d1,
    0x082efa98ec4e6c89};

// Every bit of the result depends on every bit of both arguments, and neither can cancel the other.
uint64_t mix(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) + static_cast<uint64_t>(product >> 64) + a + std::rotl(b, 29);
}

// std::hash takes one word at a time, and so runs at a third of memory bandwidth. This hash has four
// independent lanes.
uint64_t hash_bytes(const char* bytes, int64_t count, uint64_t seed) {
  std::array<uint64_t, 4> lanes;
  lanes.fill(mix(seed ^ kSalts[0], kSalts[1]));
  const auto add_line = [&](const char* line) {
#pragma GCC unroll 4
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      uint64_t words[2];
      std::memcpy(words, line + lane * sizeof(words), sizeof(words));
      lanes[lane] = mix(words[0] ^ kSalts[lane], words[1] ^ lanes[lane]);
    }
  };
  for (; count >= kLineBytes; count -= kLineBytes, bytes += kLineBytes) {
    add_line(bytes);
  }
  char rest[kLineBytes] = {};
  std::memcpy(rest, bytes, count);
  add_line(rest);
  return mix(mix(lanes[0], lanes[1]), mix(lanes[2], lanes[3]));
}

} // namespace

uint64_t hash_contents(const at::Tensor& tensor, uint64_t seed) {
  const char* start = static_cast<const char*>(tensor.const_data_ptr());
  const int64_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  std::atomic<uint64_t> hash = 0;
  run_tasks((bytes + kChunkBytes - 1) / kChunkBytes, [&](int64_t chunk) {
    const int64_t offset = chunk * kChunkBytes;
    hash += hash_bytes(start + offset, std::min(kChunkBytes, bytes - offset), seed + chunk);
  });
  return hash;
}

} // namespace eagerlayout
