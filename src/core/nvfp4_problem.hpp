// The description of a conversion to NVFP4, from it, or between the layouts of its scales.
#pragma once

#include <cinttypes>
#include <cstdint>
#include <string>

#include "core/nvfp4.hpp"
#include "core/plan_key.hpp"
#include "core/status.hpp"

namespace ng {

inline constexpr const char* kQuantizeNvfp4 = "quantize_nvfp4";
inline constexpr const char* kDequantizeNvfp4 = "dequantize_nvfp4";
inline constexpr const char* kConvertNvfp4Scales = "convert_nvfp4_scales";
inline constexpr const char* kNvfp4Conversions =
    "quantize_nvfp4 dequantize_nvfp4 convert_nvfp4_scales";

enum class Nvfp4Task : uint8_t { kQuantize, kDequantize, kConvertScales };

// Arguments are already checked, and no extent is 0.
struct Nvfp4Problem {
  Nvfp4Task task = Nvfp4Task::kQuantize;
  int64_t groups = 1;
  int64_t rows = 0;
  int64_t blocks = 0;  // In a row: K / 16.
  Matrix values{};
  Matrix codes{};
  Matrix global_scale{};  // Optional; indexed by group and row.
  Matrix scale{};
  ScaleLayout layout = ScaleLayout::kLinear;
  Matrix source_scale{};  // kConvertScales.
  ScaleLayout source_layout = ScaleLayout::kLinear;

  // The extents to visit, which include the padding of scales that are written.
  NG_HOST_DEVICE constexpr int64_t visited_rows() const {
    return task == Nvfp4Task::kDequantize ? rows : padded_scale_rows(layout, rows);
  }
  NG_HOST_DEVICE constexpr int64_t visited_blocks() const {
    return task == Nvfp4Task::kDequantize ? blocks : padded_scale_cols(layout, blocks);
  }
  NG_HOST_DEVICE uint8_t* scale_of(int64_t group, int64_t row, int64_t block) const {
    return scale_address(scale, layout, group, row, block);
  }
  NG_HOST_DEVICE float global_scale_of(int64_t group, int64_t row) const {
    return global_scale.present() ? *global_scale.at<float>(group, row, 0) : 1;
  }
};

inline void add_to_key(PlanKey& key, const Nvfp4Problem& problem) {
  key.add(problem.groups, problem.rows, problem.blocks, problem.values, problem.codes,
          problem.layout);
}

inline std::string describe(const Nvfp4Problem& problem) {
  return format("%" PRId64 " x %" PRId64 " x %" PRId64 " elements", problem.groups, problem.rows,
                problem.blocks * kNvfp4Block);
}

}  // namespace ng
