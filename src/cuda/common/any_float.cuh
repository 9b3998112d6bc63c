// Elements of FP32, FP16 or BF16, without the branches of `load_float`. Those would make each load
// wait for the one before.
#pragma once

#include "core/formats.hpp"
#include "core/matrix.hpp"

namespace ng::portable {

__device__ __forceinline__ int float_bytes(const Matrix& matrix) {
  return matrix.dtype == NG_FLOAT32 ? 4 : 2;
}

__device__ __forceinline__ const char* float_address(const Matrix& matrix, int row, int col) {
  return static_cast<const char*>(matrix.data) + matrix.offset(0, row, col) * float_bytes(matrix);
}

// It is 0 until it is loaded. Two loads of other widths into one register would wait too.
class AnyFloat {
 public:
  __device__ void load(const Matrix& matrix, const char* address, bool wanted) {
    const bool is_wide = matrix.dtype == NG_FLOAT32;
    const auto* halves = reinterpret_cast<const uint16_t*>(address);
    if (wanted) high_ = __ldca(halves + is_wide);
    if (wanted && is_wide) low_ = __ldca(halves);
  }

  __device__ float value(const Matrix& matrix) const {
    if (matrix.dtype == NG_FLOAT16) return f16_to_float(static_cast<uint16_t>(high_));
    return bits_to_float(high_ << 16 | low_);
  }

 private:
  uint32_t high_ = 0;
  uint32_t low_ = 0;
};

}  // namespace ng::portable
