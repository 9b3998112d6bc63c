// The threaded FP8 quantisers at each instruction level, against the reference's bytes.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/formats.hpp"
#include "cpu/levels.hpp"
#include "cpu/quant_kernels.hpp"

namespace ng::cpu {
namespace {

using Bytes = std::vector<uint8_t>;

// Exactly as large as they need to be, so that a sanitizer sees any stray access.
struct Tensors {
  static constexpr int kRows = 67;
  static constexpr int kCols = 523;

  Tensors(ng_dtype dtype, ng_granularity granularity, ng_scale_rule rule, bool transposed)
      : values(static_cast<size_t>(kRows * kCols * element_bytes(dtype))), codes(kRows * kCols) {
    const int64_t row_stride = transposed ? 1 : kCols;
    const int64_t col_stride = transposed ? kRows : 1;
    problem = {.rows = kRows,
               .cols = kCols,
               .values = {values.data(), dtype, 0, row_stride, col_stride},
               .codes = {codes.data(), NG_FLOAT8_E4M3, 0, row_stride, col_stride},
               .scale = {},
               .granularity = granularity,
               .block_shift = 6,
               .rule = rule};
    const bool whole = granularity == NG_PER_TENSOR;
    const QuantTiles tiles = scale_tiles(problem);
    scales.resize(sizeof(float) * static_cast<size_t>(whole ? 1 : tiles.count));
    problem.scale = {scales.data(), NG_FLOAT32, 0, whole ? 0 : tiles.across,
                     whole || granularity == NG_PER_ROW ? 0 : 1};

    std::mt19937 random(1);
    for (int i = 0; i < kRows * kCols; ++i) {
      // Any sign and mantissa, and enough exponents to reach subnormal codes and zero.
      const auto bits =
          static_cast<uint32_t>((random() & 0x807FFFFF) | (110 + random() % 24) << 23);
      store_float(problem.values, 0, i / kCols, i % kCols, bits_to_float(bits));
    }
    if (whole) return;
    store_float(problem.values, 0, 1, 70, bits_to_float(detail::kQuietNan));
    store_float(problem.values, 0, 65, 200, bits_to_float(detail::kInfinity));
  }

  Bytes values;
  Bytes codes;
  Bytes scales;
  QuantProblem problem;
};

class CpuQuantisers : public testing::TestWithParam<int> {
 protected:
  static void compare(Tensors& expected, Tensors& actual) {
    const Config config{.values = {GetParam()}};
    const Launch launch{.target = {}, .cpu_threads = 2};
    ASSERT_TRUE(quantize_reference(expected.problem, config, launch).ok());
    ASSERT_TRUE(quantize_threaded(actual.problem, config, launch).ok());
    ASSERT_TRUE(actual.scales == expected.scales);
    ASSERT_TRUE(actual.codes == expected.codes);
    ASSERT_TRUE(dequantize_reference(expected.problem, config, launch).ok());
    ASSERT_TRUE(dequantize_threaded(actual.problem, config, launch).ok());
    ASSERT_TRUE(actual.values == expected.values);
  }
};

TEST_P(CpuQuantisers, GiveTheReferencesBytes) {
  if (!processor_has(static_cast<Level>(GetParam()))) GTEST_SKIP() << "not on this processor";
  for (const ng_dtype dtype : {NG_FLOAT32, NG_FLOAT16, NG_BFLOAT16}) {
    for (const auto granularity : {NG_PER_BLOCK, NG_PER_GROUP, NG_PER_ROW, NG_PER_TENSOR}) {
      for (int flags = 0; flags < 3; ++flags) {
        SCOPED_TRACE(testing::Message() << dtype << ", " << granularity << ", " << flags);
        const ng_scale_rule rule = flags == 1 ? NG_SCALE_FLOORED_AMAX : NG_SCALE_AMAX;
        Tensors expected(dtype, granularity, rule, flags == 2);
        Tensors actual(dtype, granularity, rule, flags == 2);
        compare(expected, actual);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Levels, CpuQuantisers, testing::Values(0, 1, 2));

}  // namespace
}  // namespace ng::cpu
