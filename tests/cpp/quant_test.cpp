// The arithmetic and the division of work of the GPU's quantisers, run on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/quant_arithmetic.hpp"
#include "cuda/quantize/teams.hpp"

namespace ng::portable {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Rounding does not depend on exponents, and every midpoint between two codes is a power of two
// times one of these mantissas. So this covers all scales and all values that Scaler could get
// wrong.
TEST(Scaler, DividesExactlyAroundEveryMidpointForEveryMantissa) {
  for (uint32_t scale_bits = float_to_bits(1); scale_bits < float_to_bits(2); ++scale_bits) {
    const float scale = bits_to_float(scale_bits);
    const Scaler scaler(scale);
    for (int midpoint = 16; midpoint < 32; ++midpoint) {
      const uint32_t nearest = float_to_bits(static_cast<float>(midpoint) * scale);
      for (uint32_t bits = nearest - 1; bits <= nearest + 1; ++bits) {
        const float value = bits_to_float(bits);
        if (scaler.divide(value) != value / scale)
          FAIL() << std::hexfloat << value << " / " << scale;
      }
    }
  }
}

// Values at and beside every code and every midpoint, in units of `scale`, and the special ones.
std::vector<float> values_around(float scale) {
  std::vector<float> values{0, 1e-45F, 1, 3.4e38F, kInfinity, std::nanf("")};
  for (uint8_t code = 0; code < 0x7E; ++code) {
    const float midpoint = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2 * scale;
    values.insert(values.end(),
                  {e4m3_to_float(code) * scale, midpoint, std::nextafter(midpoint, 0.0F),
                   std::nextafter(midpoint, kInfinity)});
  }
  const size_t count = values.size();
  for (size_t index = 0; index < count; ++index) values.push_back(-values[index]);
  return values;
}

std::vector<float> magnitudes() {
  std::vector<float> all{0, kInfinity, std::nanf("")};
  for (int exponent = -149; exponent < 128; ++exponent) {
    for (const float mantissa : {1.0F, 1.3F, 1.75F, 1.9999999F})
      all.push_back(std::ldexp(mantissa, exponent));
  }
  return all;
}

TEST(Scaler, GivesTheCodesOfAnyGivenScale) {
  for (const float magnitude : magnitudes()) {
    for (const float scale : {magnitude, -magnitude}) {
      for (const float value : values_around(scale)) {
        ASSERT_EQ(float_to_e4m3(Scaler(scale).divide_any(value)), float_to_e4m3(value / scale))
            << std::hexfloat << value << " / " << scale;
      }
    }
  }
}

void expect_codes_of_computed_scale(float amax, ng_scale_rule rule, bool power_of_two) {
  const float scale = scale_from_amax(magnitude_bits(amax), rule, power_of_two);
  const Scaler scaler(scale);
  for (const float value : values_around(scale)) {
    if (magnitude_bits(value) > magnitude_bits(amax)) continue;
    const float scaled = Scaler::product_suffices(rule, power_of_two) ? scaler.multiply(value)
                                                                      : scaler.divide(value);
    ASSERT_EQ(float_to_e4m3(scaled), float_to_e4m3(scaled_value(value, scale, rule)))
        << std::hexfloat << value << " with amax " << amax;
  }
}

TEST(Scaler, GivesTheCodesOfAnyComputedScale) {
  for (const float amax : magnitudes()) {
    for (const ng_scale_rule rule : {NG_SCALE_AMAX, NG_SCALE_FLOORED_AMAX}) {
      expect_codes_of_computed_scale(amax, rule, false);
      expect_codes_of_computed_scale(amax, rule, true);
    }
  }
}

void expect_each_element_once(const QuantProblem& problem, int chunks) {
  const Teams teams = form_teams(scale_tiles(problem), chunks);
  std::vector<int> visits(static_cast<size_t>(problem.groups * problem.rows * problem.cols));
  int64_t leaders = 0;
  // One team more than there are tiles, as in the last CTA of a grid.
  for (int thread = 0; thread < (teams.tiles.count + 1) * teams.size(); ++thread) {
    const Share share = teams.share(problem, 0, thread);
    ASSERT_LE(share.chunks, teams.chunks_each());
    leaders += share.leads ? 1 : 0;
    for (int chunk = 0; chunk < share.chunks; ++chunk) {
      const int64_t row = share.row + int64_t{chunk} * teams.row_step();
      const int64_t col = share.col + int64_t{chunk} * teams.col_step();
      const int width = std::min(kChunk, share.cols_left - chunk * teams.col_step());
      ASSERT_TRUE(share.group < problem.groups && row < problem.rows &&
                  col + width <= problem.cols);
      const int64_t first = (share.group * problem.rows + row) * problem.cols + col;
      for (int64_t at = first; at < first + width; ++at) ++visits[static_cast<size_t>(at)];
    }
  }
  EXPECT_EQ(leaders, teams.tiles.count);
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
}

TEST(Teams, TakeEachElementOnce) {
  for (const ng_granularity granularity : {NG_PER_BLOCK, NG_PER_GROUP, NG_PER_ROW}) {
    for (const auto [rows, cols] : {std::array{1, 1}, {3, 0}, {261, 300}, {2, 40001}}) {
      for (int shift = 4; shift <= 8; ++shift) {
        QuantProblem problem;
        problem.groups = 2;
        problem.rows = rows;
        problem.cols = cols;
        problem.granularity = granularity;
        problem.block_shift = shift;
        for (const int chunks : {1, 2, 4, 8}) {
          SCOPED_TRACE(testing::Message() << "granularity " << granularity << ", " << rows << " x "
                                          << cols << ", shift " << shift << ", chunks " << chunks);
          expect_each_element_once(problem, chunks);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ng::portable
