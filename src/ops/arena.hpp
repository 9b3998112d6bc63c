// Hands out parts of a call's scratch. Without memory it only adds up their sizes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::ops {

class Arena {
 public:
  // Whole cache lines, which is more alignment than any plan can depend on.
  static constexpr size_t kAlignment = 128;

  explicit Arena(void* memory)
      : memory_(static_cast<char*>(memory)),
        used_(memory == nullptr ? kAlignment : -reinterpret_cast<uintptr_t>(memory) % kAlignment) {}

  void* take(size_t bytes) {
    const size_t start = used_;
    used_ += round_up(bytes, kAlignment);
    return memory_ == nullptr ? nullptr : memory_ + start;
  }

  size_t used() const { return used_; }

 private:
  char* memory_;
  size_t used_;
};

}  // namespace ng::ops
