// cuDNN takes milliseconds to choose its kernels for each new size, and ours take no time but run slower. So
// once a route's sizes are seen to change, ours serve each new one until they have lost about what that
// choice would cost. A size that is rare never pays for it, and one that is common pays at most twice. Needs
// the Lock.
#pragma once

#include "base/key_map.h"
#include "base/limits.h"

namespace eagerlayout {

class ShapeHistory {
 public:
  // The reference is good until the next call.
  int64_t& launches_left(IntArrayRef image, int64_t allowance) {
    const Launches* left = by_image_.find(image);
    if (!left) {
      left = &by_image_.remember(image, {++count_ > kSteadySizes ? allowance : 0}, limits.exact_shapes);
    }
    return left->count;
  }

 private:
  // A steady program has its batch, and the remainder at the end of an epoch.
  static constexpr int64_t kSteadySizes = 2;

  struct Launches {
    mutable int64_t count;
  };
  KeyMap<Launches> by_image_;
  int64_t count_ = 0;
};

} // namespace eagerlayout
