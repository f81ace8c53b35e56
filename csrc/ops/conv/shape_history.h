// Chooses between cuDNN and our Triton kernels when input sizes vary. cuDNN takes milliseconds to choose its
// kernels for each new size; ours need no such time but run slower. So once a plan's sizes are seen to
// change, our kernels serve each new size until they have lost about what cuDNN's choice would cost. A rare
// size never pays for that choice, and a common one pays at most twice. Needs the Lock.
#pragma once

#include "base/key_map.h"
#include "base/limits.h"

namespace eagerlayout {

class ShapeHistory {
 public:
  // How many more launches our kernel gets for this input size. The reference is valid until the next call.
  int64_t& launches_left(IntArrayRef image, int64_t allowance) {
    const Launches* left = by_image_.find(image);
    if (!left) {
      left = &by_image_.remember(image, {++count_ > kSteadySizes ? allowance : 0}, limits.exact_shapes);
    }
    return left->count;
  }

 private:
  // A program with fixed shapes has two sizes: the full batch, and the remainder at the end of an epoch.
  static constexpr int64_t kSteadySizes = 2;

  struct Launches {
    mutable int64_t count;
  };
  KeyMap<Launches> by_image_;
  int64_t count_ = 0;
};

} // namespace eagerlayout
