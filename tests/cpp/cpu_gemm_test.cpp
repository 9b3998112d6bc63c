#include <gtest/gtest.h>

#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include "core/formats.hpp"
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
class Operand {
 public:
  Operand(const Case& shape, int rows, int rows_per_scale, int row_offset, int k_offset,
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
                .x = x.codes.view,
                .w = w.codes.view,
                .scaling = Scaling::kBlock,
                .x_scale = x.scales.view,
                .w_scale = w.scales.view,
                .w_scale_per_row = shape.per_row,
                .n_offset = shape.n_offset,
                .k_offset = shape.k_offset,
                .epilogue = {out.view, {}, {}}} {}

  float& at(int64_t row, int64_t col) const { return *out.view.at<float>(0, row, col); }

  Operand x;
  Operand w;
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
  std::optional<InstructionSet> instructions;  // None for the reference.
};

void PrintTo(const Variant& variant, std::ostream* stream) { *stream << variant.name; }

class CpuGemm : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override {
    if (GetParam().instructions > best_instruction_set()) GTEST_SKIP() << "not on this processor";
  }

  static void run(const GemmProblem& problem, int threads = 2) {
    if (const auto instructions = GetParam().instructions) {
      threaded_gemm(problem, threads, *instructions);
    } else {
      reference_gemm(problem, threads);
    }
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
    check({129, 130, 17, layout});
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
  *product.problem.x.at<uint8_t>(0, 4, 149) = 0x7F;
  *product.problem.w.at<uint8_t>(0, 33, 2) = 0xFF;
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
    single.x.data = single.x.at<uint8_t>(0, row, 0);
    single.x_scale.data = single.x_scale.at<float>(0, row, 0);
    single.epilogue.out.data = alone.data();
    run(single, 1);
    ASSERT_EQ(alone, std::vector<float>(&batch.at(row, 0), &batch.at(row, 40))) << row;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, CpuGemm,
                         testing::Values(Variant{"Reference", std::nullopt},
                                         Variant{"Baseline", InstructionSet::kBaseline},
                                         Variant{"Avx2", InstructionSet::kAvx2},
                                         Variant{"Avx512", InstructionSet::kAvx512}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ng::cpu
