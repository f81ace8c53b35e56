// An intrusive shared pointer with a non-atomic count, for objects that are only touched under the Lock.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// `T` has a field `owners`, which starts at zero.
template <class T>
class Counted {
 public:
  Counted() = default;
  // Becomes one more owner of `target`.
  explicit Counted(T* target) : target_(target) {
    if (target_) {
      ++target_->owners;
    }
  }
  Counted(const Counted& other) : Counted(other.target_) {}
  Counted(Counted&& other) noexcept : target_(std::exchange(other.target_, nullptr)) {}
  // Releases the old target last, since it may own the pointer that is being assigned from.
  Counted& operator=(Counted other) noexcept {
    std::swap(target_, other.target_);
    return *this;
  }
  ~Counted() {
    reset();
  }

  void reset() {
    if (T* target = std::exchange(target_, nullptr); target && --target->owners == 0) {
      delete target;
    }
  }
  T* get() const {
    return target_;
  }
  T* operator->() const {
    return target_;
  }
  T& operator*() const {
    return *target_;
  }
  explicit operator bool() const {
    return target_ != nullptr;
  }
  bool operator==(const Counted&) const = default;

 private:
  T* target_ = nullptr;
};

} // namespace eagerlayout
