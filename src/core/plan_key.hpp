// The facts that a plan depends on, as words that are quick to hash and compare.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"

namespace ng {

// Each problem type has an overload `add_to_key(PlanKey&, const Problem&)`, which must add all that
// any of its kernels' `configure` reads.
class PlanKey {
 public:
  // Planning may tell addresses apart by their alignment up to this many bytes, and no further.
  static constexpr uintptr_t kAlignment = 64;

  // Takes integers, enumerations and matrices.
  template <class... Facts>
  void add(const Facts&... facts) {
    (add_one(facts), ...);
  }

  // No multiplication waits for the one before, since every call pays for this.
  size_t hash() const {
    uint64_t sum = 0;
    for (size_t i = 0; i < count_; ++i) sum = std::rotl(sum, 7) ^ (words_[i] * 0x9E3779B97F4A7C15);
    return sum;
  }

  bool operator==(const PlanKey& other) const {
    return std::equal(words_.begin(), words_.begin() + count_, other.words_.begin(),
                      other.words_.begin() + other.count_);
  }

 private:
  template <class Integer>
  void add_one(Integer fact) {
    words_.at(count_++) = static_cast<uint64_t>(fact);
  }

  void add_one(const Matrix& matrix) {
    const int alignment = std::countr_zero(reinterpret_cast<uintptr_t>(matrix.data) | kAlignment);
    add_one(matrix.dtype << 8 | alignment);
    if (matrix.present()) add(matrix.group_stride, matrix.row_stride, matrix.col_stride);
  }

  std::array<uint64_t, 88> words_{};
  uint32_t count_ = 0;  // Of another type than the words, so that it can stay in a register.
};

}  // namespace ng
