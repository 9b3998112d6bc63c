// The elements of an operand in any 4-bit format, one at a time.
#pragma once

#include <cstdint>

#include "core/nvfp4.hpp"

namespace ng {

inline constexpr int kSymmetricZeroPoint = 8;

// A ScaleLayout orders bytes, whatever a scale's size.
NG_HOST_DEVICE constexpr Matrix as_bytes(const Matrix& scales) {
  const int size = element_bytes(scales.dtype);
  return {scales.data, NG_UINT8, scales.group_stride * size, scales.row_stride * size, 1};
}

// A scale of INT4.
NG_HOST_DEVICE float float_at(const uint8_t* bytes, ng_dtype dtype) {
  if (dtype == NG_FLOAT32) return *reinterpret_cast<const float*>(bytes);
  const uint16_t code = *reinterpret_cast<const uint16_t*>(bytes);
  return dtype == NG_BFLOAT16 ? bf16_to_float(code) : f16_to_float(code);
}

// Scale `index` of a row.
NG_HOST_DEVICE float load_group_scale(const Operand& operand, int64_t group, int64_t row,
                                      int64_t index) {
  const ng_dtype dtype = operand.scales.dtype;
  const uint8_t* bytes = scale_address(as_bytes(operand.scales), operand.scale_layout, group, row,
                                       index * element_bytes(dtype));
  switch (operand.format.scale_type) {
    case ScaleType::kUe4m3:
      return nvfp4_scale_to_float(*bytes);
    case ScaleType::kUe8m0:
      return ue8m0_to_float(*bytes);
    default:
      return float_at(bytes, dtype);
  }
}

// Of INT4, likewise.
NG_HOST_DEVICE int load_zero_point(const Operand& operand, int64_t group, int64_t row,
                                   int64_t index) {
  if (!operand.zero_points.present()) return kSymmetricZeroPoint;
  return *scale_address(operand.zero_points, operand.scale_layout, group, row, index) & 15;
}

// What element k of a row is without its scale, which is number `index`.
NG_HOST_DEVICE float load_unscaled(const Operand& operand, int64_t group, int64_t row, int64_t k,
                                   int64_t index) {
  if (operand.format.element == Element::kE2m1) return load_e2m1(operand.codes, group, row, k);
  const int code = *operand.codes.at<uint8_t>(group, row, k >> 1) >> (k & 1) * 4 & 15;
  return static_cast<float>(code - load_zero_point(operand, group, row, index));
}

}  // namespace ng
