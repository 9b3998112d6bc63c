// Conversions between FP32 and a run of a matrix's row, in loops that the compiler vectorises.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/matrix.hpp"
#include "cpu/levels.hpp"

namespace ng::cpu {

struct Run {
  int64_t group = 0;
  int64_t row = 0;
  int64_t col = 0;
  int cols = 0;
};

// Calls `body(i, element)` along a run. A dense run has its own loop, which can be vectorised.
template <class Element, class Body>
NG_INLINE void over_run(const Matrix& matrix, const Run& run, const Body& body) {
  auto* const first = matrix.at<Element>(run.group, run.row, run.col);
  const int count = run.cols;
  const int64_t stride = matrix.col_stride;
  if (stride == 1) {
    for (int i = 0; i < count; ++i) body(i, first[i]);
  } else {
    for (int i = 0; i < count; ++i) body(i, first[i * stride]);
  }
}

NG_INLINE void load_run(const Matrix& matrix, const Run& run, float* to) {
  if (matrix.dtype == NG_FLOAT32) {
    over_run<float>(matrix, run, [to](int i, float value) { to[i] = value; });
  } else if (matrix.dtype == NG_BFLOAT16) {
    over_run<uint16_t>(matrix, run, [to](int i, uint16_t code) { to[i] = bf16_to_float(code); });
  } else if (matrix.dtype == NG_FLOAT16) {
    over_run<uint16_t>(matrix, run, [to](int i, uint16_t code) { to[i] = f16_to_float(code); });
  } else {
    over_run<uint8_t>(matrix, run, [to](int i, uint8_t code) { to[i] = e4m3_to_float(code); });
  }
}

NG_INLINE void store_run(const Matrix& matrix, const Run& run, const float* from) {
  if (matrix.dtype == NG_FLOAT32) {
    over_run<float>(matrix, run, [from](int i, float& value) { value = from[i]; });
  } else if (matrix.dtype == NG_BFLOAT16) {
    over_run<uint16_t>(matrix, run, [from](int i, uint16_t& to) { to = float_to_bf16(from[i]); });
  } else if (matrix.dtype == NG_FLOAT16) {
    over_run<uint16_t>(matrix, run, [from](int i, uint16_t& to) { to = float_to_f16(from[i]); });
  } else {
    over_run<uint8_t>(matrix, run, [from](int i, uint8_t& to) { to = float_to_e4m3(from[i]); });
  }
}

// Rounds FP32 values in place to those of a floating-point type.
NG_INLINE void round_run(ng_dtype dtype, float* values, int count) {
  for (int i = 0; dtype == NG_BFLOAT16 && i < count; ++i) {
    values[i] = bf16_to_float(float_to_bf16(values[i]));
  }
  for (int i = 0; dtype == NG_FLOAT16 && i < count; ++i) {
    values[i] = f16_to_float(float_to_f16(values[i]));
  }
}

}  // namespace ng::cpu
