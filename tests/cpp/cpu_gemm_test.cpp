#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "core/formats.hpp"
#include "core/nvfp4.hpp"
#include "cpu/gemm.hpp"

namespace ng::cpu {
namespace {

enum class Layout : uint8_t { kPacked, kPadded, kTransposed, kSpread };

struct Case {
  int m;
  int n;
  int k;
  Layout layout = Layout::kPacked;
  bool packed_scales = false;
  bool per_row = false;
  int n_offset = 0;
  int k_offset = 0;
};

// A matrix whose memory is all one bits around its elements: a NaN in every format.
class Buffer {
 public:
  Buffer(ng_dtype dtype, int64_t rows, int64_t cols, Layout layout) {
    const int64_t strides[][2] = {{cols, 1}, {cols + 3, 1}, {1, rows + 1}, {2 * cols + 1, 2}};
    const auto [row_stride, col_stride] = strides[static_cast<int>(layout)];
    const int64_t size = element_bytes(dtype);
    bytes.assign(static_cast<size_t>((rows * row_stride + cols * col_stride + 2) * size), 0xFF);
    view = {bytes.data() + size, dtype, 0, row_stride, col_stride};
  }
  Buffer(const Buffer&) = delete;

  std::vector<uint8_t> bytes;
  Matrix view;
};

// Random codes and scales, and their products as doubles.
class BlockOperand {
 public:
  BlockOperand(const Case& shape, int rows, int rows_per_scale, int row_offset, int k_offset,
               unsigned seed)
      : codes(NG_FLOAT8_E4M3, rows, shape.k, shape.layout),
        scales(shape.packed_scales ? NG_INT32 : NG_FLOAT32,
               (row_offset + rows - 1) / rows_per_scale + 1,
               ceil_div(k_offset + shape.k, shape.packed_scales ? 512 : 128), shape.layout) {
    std::mt19937 random(seed);
    for (int row = 0; row < rows; ++row) {
      values.emplace_back();
      for (int k = 0; k < shape.k; ++k) {
        const auto code = static_cast<uint8_t>(random() % 127 + random() % 2 * 128);
        *codes.view.at<uint8_t>(0, row, k) = code;
        values.back().push_back(e4m3_to_float(code) * set_scale((row_offset + row) / rows_per_scale,
                                                                (k_offset + k) / 128));
      }
    }
  }

  Buffer codes;
  Buffer scales;
  std::vector<std::vector<double>> values;

 private:
  // Neighbouring scales differ, so that taking the wrong one shows.
  double set_scale(int row, int block) const {
    const int exponent = (row * 3 + block) % 5 - 8;
    if (scales.view.dtype == NG_INT32) {
      auto* word = reinterpret_cast<uint8_t*>(scales.view.at<uint32_t>(0, row, block / 4));
      word[block % 4] = static_cast<uint8_t>(127 + exponent);
      return std::ldexp(1.0, exponent);
    }
    return *scales.view.at<float>(0, row, block) = std::ldexp(1.3F, exponent);
  }
};

struct Product {
  explicit Product(const Case& shape)
      : x(shape, shape.m, 1, 0, 0, 1),
        w(shape, shape.n, shape.per_row ? 1 : 128, shape.per_row ? 0 : shape.n_offset,
          shape.k_offset, 2),
        out(NG_FLOAT32, shape.m, shape.n, shape.layout),
        problem{.m = shape.m,
                .n = shape.n,
                .k = shape.k,
                .x = {x.codes.view, x.scales.view, formats::kFp8Group},
                .w = {.codes = w.codes.view,
                      .scales = w.scales.view,
                      .format = shape.per_row ? formats::kFp8Group : formats::kFp8Block,
                      .row_offset = shape.n_offset,
                      .k_offset = shape.k_offset},
                .epilogue = {out.view, {}, {}}} {}

  float& at(int64_t row, int64_t col) const { return *out.view.at<float>(0, row, col); }

  BlockOperand x;
  BlockOperand w;
  Buffer out;
  GemmProblem problem;
};

// Expects `alpha * product + shift` in each element, and nothing written around them.
void expect_product(Product& product, double shift = 0) {
  const double alpha = product.problem.epilogue.alpha;
  for (int64_t row = 0; row < product.problem.m; ++row) {
    for (int64_t col = 0; col < product.problem.n; ++col) {
      const auto& x = product.x.values[static_cast<size_t>(row)];
      const auto& w = product.w.values[static_cast<size_t>(col)];
      double sum = shift;
      double magnitude = std::abs(shift);
      for (size_t k = 0; k < x.size(); ++k) {
        sum += alpha * x[k] * w[k];
        magnitude += std::abs(alpha * x[k] * w[k]);
      }
      ASSERT_NEAR(product.at(row, col), sum, 0x1p-19 * magnitude) << "at " << row << ", " << col;
      product.at(row, col) = bits_to_float(0xFFFFFFFF);
    }
  }
  EXPECT_EQ(product.out.bytes, std::vector<uint8_t>(product.out.bytes.size(), 0xFF));
}

struct Variant {
  const char* name;
  std::optional<Level> level;  // None for the reference.
  Loop loop = Loop::kStream;
};

void PrintTo(const Variant& variant, std::ostream* stream) { *stream << variant.name; }

class CpuGemm : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override {
    if (!processor_has(GetParam().level.value_or(Level::kPlain)))
      GTEST_SKIP() << "not on this processor";
  }

  static void run(const GemmProblem& problem, int threads = 2) {
    if (const auto level = GetParam().level) {
      threaded_gemm(problem, threads, *level, GetParam().loop);
    } else {
      reference_gemm(problem, threads);
    }
  }

  static bool takes_formats(const Format& x, const Format& w) {
    GemmProblem problem;
    problem.x.format = x;
    problem.w.format = w;
    return takes(GetParam().level.value_or(Level::kPlain), problem);
  }

  static void check(const Case& shape) {
    SCOPED_TRACE(testing::Message() << shape.m << " x " << shape.n << " x " << shape.k);
    Product product(shape);
    run(product.problem);
    expect_product(product);
  }
};

TEST_P(CpuGemm, RaggedShapesInEveryLayout) {
  for (const Layout layout :
       {Layout::kPacked, Layout::kPadded, Layout::kTransposed, Layout::kSpread}) {
    SCOPED_TRACE(static_cast<int>(layout));
    check({1, 1, 1, layout});
    check({3, 5, 0, layout});
    check({4, 32, 128, layout});
    check({5, 161, 259, layout});
    check({131, 33, 130, layout});
    check({259, 301, 17, layout});
    check({35, 67, 1100, layout});
  }
}

TEST_P(CpuGemm, EveryKindOfScaleAndShard) {
  for (int flags = 0; flags < 16; ++flags) {
    SCOPED_TRACE(flags);
    for (const int k : {64, 65, 192, 590}) {
      check({2, 197, k, Layout::kPadded, (flags & 1) != 0, (flags & 2) != 0, (flags & 4) * 16,
             (flags & 8) * 8});
    }
  }
}

TEST_P(CpuGemm, AlphaBiasAndAccumulationInPlace) {
  for (const int k : {0, 200}) {
    Product product({5, 133, k});
    uint16_t bias = float_to_bf16(3);
    product.problem.epilogue = {product.out.view, product.out.view, {&bias, NG_BFLOAT16}, -0.75F};
    for (int i = 0; i < 5 * 133; ++i) product.at(i / 133, i % 133) = 8;
    run(product.problem);
    expect_product(product, 11);
  }
}

TEST_P(CpuGemm, NanCodesReachTheirRowAndColumnAlone) {
  const Product product({6, 37, 150});
  *product.problem.x.codes.at<uint8_t>(0, 4, 149) = 0x7F;
  *product.problem.w.codes.at<uint8_t>(0, 33, 2) = 0xFF;
  run(product.problem);
  for (int row = 0; row < 6; ++row) {
    for (int col = 0; col < 37; ++col) {
      ASSERT_EQ(std::isnan(product.at(row, col)), row == 4 || col == 33) << row << ", " << col;
    }
  }
}

TEST_P(CpuGemm, BitsDependNeitherOnTheBatchNorOnThreads) {
  const Product batch({134, 40, 400});
  run(batch.problem, 3);
  std::vector<float> alone(40);
  for (int row = 0; row < 134; ++row) {
    GemmProblem single = batch.problem;
    single.m = 1;
    single.x.codes.data = single.x.codes.at<uint8_t>(0, row, 0);
    single.x.scales.data = single.x.scales.at<float>(0, row, 0);
    single.epilogue.out.data = alone.data();
    run(single, 1);
    ASSERT_EQ(alone, std::vector<float>(&batch.at(row, 0), &batch.at(row, 40))) << row;
  }
}

// Row i of the weights is code i at every k, and token j is 1 at k = j alone.
TEST_P(CpuGemm, EveryE4m3CodeIsExactInEveryPlace) {
  Product product({64, 256, 64});
  float one = 1;
  product.problem.x.scales = product.problem.w.scales = {&one, NG_FLOAT32};
  for (int k = 0; k < 64; ++k) {
    for (int row = 0; row < 64; ++row)
      *product.problem.x.codes.at<uint8_t>(0, row, k) = row == k ? 0x38 : 0;
    for (int col = 0; col < 256; ++col)
      *product.problem.w.codes.at<uint8_t>(0, col, k) = static_cast<uint8_t>(col);
  }
  run(product.problem);
  for (int row = 0; row < 64; ++row) {
    for (int col = 0; col < 256; ++col) {
      const float value = e4m3_to_float(static_cast<uint8_t>(col));
      ASSERT_TRUE(std::isnan(value) ? std::isnan(product.at(row, col))
                                    : product.at(row, col) == value)
          << "code " << col << " at " << row;
    }
  }
}

// A batch of matrices in any format, of values so small and so few that every sum is exact.
class ExactOperand {
 public:
  static constexpr int kGroups = 2;

  ExactOperand(ng_dtype dtype, int rows, int k, Layout layout, ScaleLayout scale_layout)
      : codes(dtype, kGroups * rows, dtype == NG_UINT8 ? k / 2 : k, layout),
        scales(NG_UINT8, kGroups * padded_scale_rows(scale_layout, rows),
               padded_scale_cols(scale_layout, k / kNvfp4Block), Layout::kPacked),
        values(static_cast<size_t>(kGroups * rows)) {
    codes.view.group_stride = rows * codes.view.row_stride;
    scales.view.group_stride = padded_scale_rows(scale_layout, rows) * scales.view.row_stride;
    std::mt19937 random(static_cast<unsigned>(rows));
    for (int index = 0; index < kGroups * rows; ++index) {
      for (int col = 0; col < k; ++col) {
        const auto code = static_cast<uint32_t>(random() % 16);
        float value = e2m1_to_float(code);
        if (dtype == NG_UINT8) {
          uint8_t& pair = *codes.view.at<uint8_t>(0, index, col / 2);
          pair = static_cast<uint8_t>(col % 2 == 0 ? code : pair | code << 4);
          const int block = col / kNvfp4Block;
          const float scale = 0.5F * static_cast<float>((index + block) % 5);
          *scale_address(scales.view, scale_layout, index / rows, index % rows, block) =
              float_to_e4m3(block % 3 == 0 ? -scale : scale);  // The sign must be ignored.
          value *= scale;
        } else {
          store_float(codes.view, 0, index, col, value);
        }
        values[static_cast<size_t>(index)].push_back(value);
      }
    }
  }

  Buffer codes;
  Buffer scales;
  std::vector<std::vector<float>> values;
};

struct Formats {
  Format x;
  Format w;
};

template <class Run>
void expect_exact_batch(const Formats& pair, const Case& shape, ScaleLayout scale_layout,
                        const Run& run) {
  const ExactOperand x(pair.x.dtype(), shape.m, shape.k, shape.layout, scale_layout);
  const ExactOperand w(pair.w.dtype(), shape.n, shape.k, shape.layout, scale_layout);
  Buffer out(NG_FLOAT32, ExactOperand::kGroups * shape.m, shape.n, shape.layout);
  out.view.group_stride = shape.m * out.view.row_stride;
  std::vector<float> factors(static_cast<size_t>(shape.m + shape.n));
  for (size_t i = 0; i < factors.size(); ++i)
    factors[i] = std::ldexp(1.0F, static_cast<int>(i % 3));
  const Matrix by_row{factors.data(), NG_FLOAT32, 0, 1, 0};
  const bool scaled = pair.w.scales_sum();
  run({.m = shape.m,
       .n = shape.n,
       .k = shape.k,
       .x = {x.codes.view, scaled ? by_row : x.scales.view, pair.x, scale_layout},
       .w = {w.codes.view, scaled ? by_row : w.scales.view, pair.w, scale_layout},
       .epilogue = {out.view, {}, {}},
       .grouping = {.layout = GroupLayout::kBatch, .groups = ExactOperand::kGroups}});
  for (int index = 0; index < ExactOperand::kGroups * shape.m; ++index) {
    const std::vector<float>& token = x.values[index];
    for (int col = 0; col < shape.n; ++col) {
      const std::vector<float>& weights = w.values[index / shape.m * shape.n + col];
      const float sum = std::inner_product(token.begin(), token.end(), weights.begin(), 0.0F);
      ASSERT_EQ(load_float(out.view, 0, index, col),
                scaled ? sum * factors[index % shape.m] * factors[col] : sum)
          << "at " << index << ", " << col;
    }
  }
}

TEST_P(CpuGemm, BatchesOfEveryOtherFormat) {
  for (const Formats& pair : {Formats{formats::kFp8Row, formats::kFp8Row},
                              {formats::kBf16, formats::kBf16},
                              {formats::kF16, formats::kF16},
                              {formats::kNvfp4, formats::kNvfp4},
                              {formats::kBf16, formats::kNvfp4},
                              {formats::kF16, formats::kNvfp4}}) {
    if (!takes_formats(pair.x, pair.w)) continue;
    for (const ScaleLayout scales :
         {ScaleLayout::k128x4, ScaleLayout::k8x4, ScaleLayout::kLinear}) {
      for (const Case& shape : {Case{1, 1, 16},
                                {2, 3, 0},
                                {7, 133, 256},
                                {11, 50, 336, Layout::kPadded},
                                {3, 9, 192, Layout::kTransposed},
                                {5, 6, 144, Layout::kSpread}}) {
        SCOPED_TRACE(testing::Message()
                     << format_name(pair.x) << " x " << format_name(pair.w) << ", scale layout "
                     << static_cast<int>(scales) << ", K = " << shape.k);
        expect_exact_batch(pair, shape, scales, [](const GemmProblem& batch) { run(batch); });
      }
    }
  }
}

// Each token is a small and a smaller value, whose difference is subnormal if they are not.
TEST_P(CpuGemm, TinyTokensAreNotFlushed) {
  if (!takes_formats(formats::kBf16, formats::kNvfp4)) return;
  constexpr int kRows = 70;
  constexpr int kCols = 40;
  constexpr int kK = 400;
  const Buffer x(NG_BFLOAT16, kRows, kK, Layout::kPadded);
  const Buffer out(NG_FLOAT32, kRows, kCols, Layout::kPadded);
  const auto unit = [](int row) { return std::ldexp(1.0F, -133 + row * 7 % 40); };
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < kK; ++k) store_float(x.view, 0, row, k, 0);
    store_float(x.view, 0, row, row * 5, (row % 3 == 0 ? 2 : 129) * unit(row));
    store_float(x.view, 0, row, row * 5 + 1, (row % 3 == 0 ? -1 : -128) * unit(row));
    for (int col = 0; col < kCols; ++col) store_float(out.view, 0, row, col, unit(row) / 1024);
  }
  // Every weight is the least that there is, 2^-10.
  std::vector<uint8_t> codes(kK / 2, 0x11);
  std::vector<uint8_t> scales(kK / kNvfp4Block, 0x01);
  run({.m = kRows,
       .n = kCols,
       .k = kK,
       .x = {x.view, {}, formats::kBf16},
       .w = {{codes.data(), NG_UINT8, 0, 0, 1},
             {scales.data(), NG_UINT8, 0, 0, 1},
             formats::kNvfp4},
       .epilogue = {out.view, out.view, {}}});
  for (int row = 0; row < kRows; ++row) {
    for (int col = 0; col < kCols; ++col) {
      ASSERT_EQ(load_float(out.view, 0, row, col), unit(row) / 512) << row << ", " << col;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, CpuGemm,
                         testing::Values(Variant{"Reference", std::nullopt},
                                         Variant{"PlainStream", Level::kPlain, Loop::kStream},
                                         Variant{"PlainBlocked", Level::kPlain, Loop::kBlocked},
                                         Variant{"Avx2Stream", Level::kAvx2, Loop::kStream},
                                         Variant{"Avx2Blocked", Level::kAvx2, Loop::kBlocked},
                                         Variant{"Avx512Stream", Level::kAvx512, Loop::kStream},
                                         Variant{"Avx512Blocked", Level::kAvx512, Loop::kBlocked},
                                         Variant{"Avx512Bf16Blocked", Level::kAvx512Bf16,
                                                 Loop::kBlocked},
                                         Variant{"AmxBlocked", Level::kAmx, Loop::kBlocked}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ng::cpu
