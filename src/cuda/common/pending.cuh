// An element of any floating-point type that is widened apart from its load, so that several loads
// are in flight together.
#pragma once

#include "core/formats.hpp"
#include "core/matrix.hpp"

namespace ng::portable {

class Pending {
 public:
  __device__ Pending(const Matrix& matrix, int row, int col, bool wanted) : dtype_(matrix.dtype) {
    if (wanted && dtype_ == NG_FLOAT32) word_ = *matrix.at<uint32_t>(0, row, col);
    if (wanted && dtype_ != NG_FLOAT32) half_ = *matrix.at<uint16_t>(0, row, col);
  }

  // 0 if it was not wanted.
  __device__ float value() const {
    if (dtype_ == NG_FLOAT32) return bits_to_float(word_);
    return dtype_ == NG_FLOAT16 ? f16_to_float(half_) : bf16_to_float(half_);
  }

 private:
  ng_dtype dtype_;
  uint32_t word_ = 0;
  uint16_t half_ = 0;
};

}  // namespace ng::portable
