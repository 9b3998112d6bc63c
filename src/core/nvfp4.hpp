// The NVFP4 format: E2M1 elements, two to a byte, with an E4M3 scale for each 16 of a row.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/formats.hpp"
#include "core/gemm_problem.hpp"
#include "core/matrix.hpp"

namespace ng {

inline constexpr int kNvfp4Block = formats::kNvfp4.scale_cols;

// The low four bits of `code`: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
NG_HOST_DEVICE float e2m1_to_float(uint32_t code) {
  return bits_to_float((code & 8U) << 28 | detail::widen_magnitude<1, 1>(code & 7U));
}

// A scale has no sign, so its top bit is ignored. 0x7F is NaN.
NG_HOST_DEVICE float nvfp4_scale_to_float(uint8_t code) { return e4m3_to_float(code & 0x7F); }

// A tiled layout pads the rows to a multiple of this, and the columns to a multiple of 4.
NG_HOST_DEVICE constexpr int scale_tile_rows(ScaleLayout layout) {
  return layout == ScaleLayout::k128x4 ? 128 : layout == ScaleLayout::k8x4 ? 8 : 1;
}

NG_HOST_DEVICE constexpr int64_t padded_scale_rows(ScaleLayout layout, int64_t rows) {
  return round_up(rows, scale_tile_rows(layout));
}

NG_HOST_DEVICE constexpr int64_t padded_scale_cols(ScaleLayout layout, int64_t cols) {
  return layout == ScaleLayout::kLinear ? cols : round_up(cols, 4);
}

// The offset of a scale within its group. `row_stride` is the padded number of columns, or in the
// linear layout any pitch. Columns 4i to 4i + 3 of a row are neighbours in every layout.
NG_HOST_DEVICE constexpr int64_t scale_offset(ScaleLayout layout, int64_t row_stride, int64_t row,
                                              int64_t col) {
  switch (layout) {
    case ScaleLayout::k128x4:
      return (row & ~int64_t{127}) * row_stride + (col >> 2) * 512 +
             ((row & 31) * 16 + (row >> 5 & 3) * 4 + (col & 3));
    case ScaleLayout::k8x4:
      return (row & ~int64_t{7}) * row_stride + (col >> 2) * 32 + ((row & 7) * 4 + (col & 3));
    default:
      return row * row_stride + col;
  }
}

// Where the scale of elements [16 * col, 16 * col + 16) of a row is.
NG_HOST_DEVICE uint8_t* scale_address(const Matrix& scales, ScaleLayout layout, int64_t group,
                                      int64_t row, int64_t col) {
  return scales.at<uint8_t>(group, 0, 0) + scale_offset(layout, scales.row_stride, row, col);
}

NG_HOST_DEVICE float load_nvfp4_scale(const Matrix& scales, ScaleLayout layout, int64_t group,
                                      int64_t row, int64_t col) {
  return nvfp4_scale_to_float(*scale_address(scales, layout, group, row, col));
}

// Element k of a row of packed bytes, without its scale. Even k is in the low nibble.
NG_HOST_DEVICE float load_e2m1(const Matrix& packed, int64_t group, int64_t row, int64_t k) {
  return e2m1_to_float(*packed.at<uint8_t>(group, row, k >> 1) >> (k & 1) * 4);
}

}  // namespace ng
