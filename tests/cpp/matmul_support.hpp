// Operands of every format, with the values that they stand for, for the tests of matmul.h.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "api_support.hpp"
#include "core/formats.hpp"

namespace ng::testing {

struct Kind {
  const char* name;
  ng_format format;
  ng_dtype dtype;
  ng_scale_layout layout = NG_SCALES_128X4;
};

inline constexpr Kind kBf16{"bf16", NG_FORMAT_16BIT, NG_BFLOAT16};
inline constexpr Kind kF16{"f16", NG_FORMAT_16BIT, NG_FLOAT16};
inline constexpr Kind kRow{"row", NG_FORMAT_FP8_ROW, NG_FLOAT8_E4M3};
inline constexpr Kind kGroup{"1x128", NG_FORMAT_FP8_1X128, NG_FLOAT8_E4M3};
inline constexpr Kind kBlock{"128x128", NG_FORMAT_FP8_128X128, NG_FLOAT8_E4M3};
inline constexpr Kind kGroup32{"1x32", NG_FORMAT_FP8_1X32, NG_FLOAT8_E4M3};
inline constexpr Kind kBlock32{"32x32", NG_FORMAT_FP8_32X32, NG_FLOAT8_E4M3};
inline constexpr Kind kFp4{"nvfp4 128x4", NG_FORMAT_NVFP4, NG_UINT8};
inline constexpr Kind kFp4Small{"nvfp4 8x4", NG_FORMAT_NVFP4, NG_UINT8, NG_SCALES_8X4};
inline constexpr Kind kFp4Linear{"nvfp4 linear", NG_FORMAT_NVFP4, NG_UINT8, NG_SCALES_LINEAR};
inline constexpr Kind kMxfp4{"mxfp4", NG_FORMAT_MXFP4, NG_UINT8};
inline constexpr Kind kMxfp4Linear{"mxfp4 linear", NG_FORMAT_MXFP4, NG_UINT8, NG_SCALES_LINEAR};
inline constexpr Kind kInt4{"int4", NG_FORMAT_INT4, NG_UINT8};

inline constexpr int kNoStack = 0;

inline ng_tensor matrices(const void* data, ng_dtype dtype, int stack, int64_t rows, int64_t cols) {
  return stack == kNoStack ? view(data, dtype, {rows, cols})
                           : view(data, dtype, {stack, rows, cols});
}

// Codes are those of E2M1 in every format but INT4, and scales are powers of two, so that sums are
// exact. INT4's are FP16, for each 32.
class Stored {
 public:
  Stored(const Kind& kind, int stack, int rows, int k, unsigned seed)
      : kind_(kind), stack_(stack), rows_(rows), k_(k) {
    const int groups = std::max(stack, 1);
    codes_.resize(size_t{2} * groups * rows * k);
    scales_.resize(static_cast<size_t>(groups) * round_up(rows, 128) * round_up(k, 64));
    // What no scale is written over is NaN.
    std::memset(scales_.data(), 0xFF, scales_.size() * sizeof(float));
    std::mt19937 random(seed);
    for (int group = 0; group < groups; ++group) {
      globals_.push_back(std::ldexp(1.0F, static_cast<int>((group + seed) % 3) + 1));
      for (int at = 0; at < rows * k; ++at) {
        values_.push_back(set_code(values_.size(), random() % 16) *
                          set_scale(group, at / k, at % k));
      }
    }
  }

  double at(int group, int row, int k) const {
    return values_[((stack_ == kNoStack ? 0 : group) * rows_ + row) * k_ + k];
  }

  ng_operand operand() const {
    ng_operand result{};
    result.format = kind_.format;
    result.codes = matrices(codes_.data(), kind_.dtype, stack_, rows_, is_packed() ? k_ / 2 : k_);
    if (kind_.format == NG_FORMAT_16BIT) return result;
    const ng_dtype scale_dtype = is_int4() ? NG_FLOAT16 : is_packed() ? NG_UINT8 : NG_FLOAT32;
    result.scale =
        matrices(scales_.data(), scale_dtype, stack_, scale_rows(), scale_cols() / scale_width());
    if (!is_packed()) return result;
    result.scale_layout = kind_.layout;
    if (is_int4()) result.group_size = block_cols();
    if (!is_nvfp4()) return result;
    result.global_scale = view(globals_.data(), NG_FLOAT32, {std::ssize(globals_)});
    return result;
  }

 private:
  bool is_packed() const { return kind_.dtype == NG_UINT8; }
  bool is_nvfp4() const { return kind_.format == NG_FORMAT_NVFP4; }
  bool is_int4() const { return kind_.format == NG_FORMAT_INT4; }
  bool is_tiled() const { return is_packed() && kind_.layout != NG_SCALES_LINEAR; }
  int tile_rows() const { return kind_.layout == NG_SCALES_128X4 ? 128 : 8; }
  int block_rows() const {
    if (kind_.format == NG_FORMAT_FP8_32X32) return 32;
    return kind_.format == NG_FORMAT_FP8_128X128 ? 128 : 1;
  }
  int block_cols() const {
    if (kind_.format == NG_FORMAT_FP8_ROW) return k_;
    if (kind_.format == NG_FORMAT_FP8_1X32 || kind_.format == NG_FORMAT_FP8_32X32) return 32;
    return is_nvfp4() ? 16 : is_packed() ? 32 : 128;
  }
  // The columns that one scale takes. Those of a packed format are bytes.
  int scale_width() const { return is_int4() ? 2 : 1; }
  int scale_rows() const {
    return is_tiled() ? round_up(rows_, tile_rows()) : ceil_div(rows_, block_rows());
  }
  int scale_cols() const {
    return round_up(ceil_div(k_, block_cols()) * scale_width(), is_tiled() ? 4 : 1);
  }

  double set_code(size_t index, uint32_t code) {
    constexpr std::array kMagnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
    const float value = (code < 8 ? 1.0F : -1.0F) * kMagnitudes[code % 8];
    if (is_packed()) {
      codes_[index / 2] |= static_cast<uint8_t>(code << index % 2 * 4);
    } else {
      store_float({codes_.data(), kind_.dtype, 0, 0, 1}, 0, 0, static_cast<int64_t>(index), value);
    }
    return is_int4() ? code - 8.0 : value;
  }

  double set_scale(int group, int row, int k) {
    if (kind_.format == NG_FORMAT_16BIT) return 1;
    const int i = row / block_rows();
    const int j = k / block_cols() * scale_width();
    const int exponent = (group + 2 * i + j) % 3 - 1;
    const float scale = std::ldexp(1.0F, exponent);
    int place = i * scale_cols() + j;
    if (is_tiled()) {
      const int within = tile_rows() == 8 ? i % 8 : i % 32 * 4 + i % 128 / 32;
      place = ((i / tile_rows() * (scale_cols() / 4) + j / 4) * tile_rows() + within) * 4 + j % 4;
    }
    place += group * scale_rows() * scale_cols();
    if (!is_packed()) return scales_[place] = scale;
    uint8_t* const bytes = reinterpret_cast<uint8_t*>(scales_.data()) + place;
    if (is_int4()) {
      store_float({bytes, NG_FLOAT16, 0, 0, 1}, 0, 0, 0, scale);
    } else {
      *bytes = is_nvfp4() ? float_to_e4m3(scale) : static_cast<uint8_t>(127 + exponent);
    }
    return is_nvfp4() ? scale / globals_[group] : scale;
  }

  Kind kind_;
  int stack_;
  int rows_;
  int k_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<float> globals_;
  std::vector<double> values_;
};

struct Candidates {
  std::vector<std::string> labels;    // Best first.
  std::vector<std::string> refusals;  // Each "kernel: reason".
};

template <class Args>
Candidates candidates_of(Args args, const char* model = nullptr) {
  Candidates found;
  const ng_device_info device =
      model == nullptr ? narrowgemm::describe_device(NG_CPU) : narrowgemm::describe_model(model);
  ng_plan plan{};
  plan.size = sizeof(plan);
  plan.device = &device;
  plan.context = &found;
  plan.visit = [](void* context, const char* label, double /*us*/, const char* refusal) {
    auto& [labels, refusals] = *static_cast<Candidates*>(context);
    if (refusal == nullptr) return labels.push_back(label);
    refusals.push_back(std::string(label) + ": " + refusal);
  };
  args.size = sizeof(args);
  EXPECT_EQ(narrowgemm::detail::Operation<Args>::plan(&args, nullptr, &plan), NG_OK)
      << ng_last_error();
  return found;
}

// The scratch starts as NaN, and has guard bytes after it.
template <class Args>
void run_with_scratch(const Args& args, const char* kernel = nullptr) {
  ng_call call = forcing(kernel);
  call.cpu_threads = 1;
  call.scratch_bytes = narrowgemm::plan(args, call).scratch_bytes;
  std::vector<uint8_t> scratch(call.scratch_bytes + 256, 0xFF);
  call.scratch = scratch.data();
  narrowgemm::run(args, call);
  EXPECT_EQ(std::count(scratch.end() - 256, scratch.end(), 0xFF), 256);
}

}  // namespace ng::testing
