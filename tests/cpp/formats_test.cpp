#include "core/formats.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <string>

#include "core/epilogue.hpp"

namespace ng {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Format {
  const char* name;
  int mantissa_bits;
  int bias;
  uint32_t sign;
  uint32_t largest;  // The code of the largest finite value.
  bool has_infinity;
  float (*widen)(uint32_t);
  uint32_t (*narrow)(float);

  // The definition of a code without its sign, continued past the largest.
  double value(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  uint32_t overflow() const { return has_infinity ? largest + 1 : largest; }
};

constexpr std::array kFormats{
    Format{"E4m3", 3, 7, 0x80, 0x7E, false,
           [](uint32_t code) { return e4m3_to_float(static_cast<uint8_t>(code)); },
           [](float value) -> uint32_t { return float_to_e4m3(value); }},
    Format{"F16", 10, 15, 0x8000, 0x7BFF, true,
           [](uint32_t code) { return f16_to_float(static_cast<uint16_t>(code)); },
           [](float value) -> uint32_t { return float_to_f16(value); }},
    Format{"Bf16", 7, 127, 0x8000, 0x7F7F, true,
           [](uint32_t code) { return bf16_to_float(static_cast<uint16_t>(code)); },
           [](float value) -> uint32_t { return float_to_bf16(value); }},
};

void PrintTo(const Format& format, std::ostream* stream) { *stream << format.name; }

class NarrowFormat : public testing::TestWithParam<Format> {};

TEST_P(NarrowFormat, WidensEveryCode) {
  const Format& format = GetParam();
  for (uint32_t code = 0; code < 2 * format.sign; ++code) {
    const uint32_t magnitude = code % format.sign;
    const float got = format.widen(code);
    if (magnitude > format.overflow()) {
      ASSERT_TRUE(std::isnan(got)) << code;
      continue;
    }
    const double expected = magnitude > format.largest ? HUGE_VAL : format.value(magnitude);
    ASSERT_EQ(std::abs(got), expected) << code;
    ASSERT_EQ(std::signbit(got), code >= format.sign) << code;
  }
}

TEST_P(NarrowFormat, RoundsToNearestEvenAroundEveryTie) {
  const Format& format = GetParam();
  for (uint32_t code = 0; code <= format.largest; ++code) {
    const uint32_t above = code == format.largest ? format.overflow() : code + 1;
    const auto exact = static_cast<float>(format.value(code));
    const auto tie = static_cast<float>((format.value(code) + format.value(code + 1)) / 2);
    const std::pair<float, uint32_t> cases[] = {{exact, code},
                                                {std::nextafter(exact, 0.0F), code},
                                                {std::nextafter(exact, kInfinity), code},
                                                {std::nextafter(tie, 0.0F), code},
                                                {tie, code % 2 == 0 ? code : above},
                                                {std::nextafter(tie, kInfinity), above}};
    for (const auto& [value, expected] : cases) {
      ASSERT_EQ(format.narrow(value), expected) << value;
      ASSERT_EQ(format.narrow(-value), expected | format.sign) << -value;
    }
  }
}

TEST_P(NarrowFormat, SaturatesOrOverflows) {
  const Format& format = GetParam();
  const auto beyond = static_cast<float>(format.value(format.largest + 1));
  for (const float value : {beyond, beyond * 1.5F, std::numeric_limits<float>::max(), kInfinity}) {
    EXPECT_EQ(format.narrow(value), format.overflow()) << value;
    EXPECT_EQ(format.narrow(-value), format.overflow() | format.sign) << -value;
  }
}

TEST_P(NarrowFormat, KeepsNanWhateverItsPayload) {
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_EQ(GetParam().narrow(bits_to_float(bits)), GetParam().sign - 1) << bits;
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, NarrowFormat, testing::ValuesIn(kFormats),
                         testing::PrintToStringParamName());

TEST(Formats, E4m3PairsWidenToF16Exactly) {
  for (uint32_t codes = 0; codes < 0x10000; ++codes) {
    const uint32_t pair = e4m3x2_to_f16x2(static_cast<uint16_t>(codes));
    for (int half = 0; half < 2; ++half) {
      const float expected = e4m3_to_float(static_cast<uint8_t>(codes >> 8 * half));
      const float got = f16_to_float(static_cast<uint16_t>(pair >> 16 * half));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(got) : got == expected) << codes;
    }
  }
}

TEST(Formats, Ue8m0IsAPowerOfTwoOrNan) {
  for (int code = 0; code < 255; ++code) {
    EXPECT_EQ(ue8m0_to_float(static_cast<uint8_t>(code)), std::ldexp(1.0, code - 127));
  }
  EXPECT_TRUE(std::isnan(ue8m0_to_float(255)));
}

TEST(Formats, PackedScalesStartAtTheLowestByte) {
  uint32_t words[] = {0, 0x777E807F, 0, 0x81};
  const Matrix scales{words, NG_INT32, 0, 1, 2};
  const float expected[] = {1, 2, 0.5F, 0x1p-8F, 4};
  for (int block = 0; block < 5; ++block)
    EXPECT_EQ(load_scale(scales, 0, 1, block), expected[block]);
}

TEST(Formats, StoreWritesOneElementAndLoadReadsIt) {
  const std::pair<ng_dtype, uint32_t> cases[] = {{NG_FLOAT32, 0xBFC00000},
                                                 {NG_FLOAT16, 0xBE00},
                                                 {NG_BFLOAT16, 0xBFC0},
                                                 {NG_FLOAT8_E4M3, 0xBC}};
  for (const auto& [dtype, code] : cases) {
    alignas(float) std::array<uint8_t, 128> memory{};
    const Matrix matrix{memory.data(), dtype, 12, 1, 3};
    store_float(matrix, 1, 2, 3, -1.5F);
    std::array<uint8_t, 128> expected{};
    std::memcpy(&expected[23 * static_cast<size_t>(element_bytes(dtype))], &code, sizeof code);
    EXPECT_EQ(memory, expected) << dtype;
    EXPECT_EQ(load_float(matrix, 1, 2, 3), -1.5F) << dtype;
  }
}

Matrix scalar(float& value) { return {&value, NG_FLOAT32}; }

TEST(Epilogue, RoundsTheProductThenAddsBiasThenAddend) {
  float bias = -(1 + 0x1p-11F);
  float out = 0x1p-30F;
  GemmProblem problem;
  problem.epilogue = {scalar(out), scalar(out), scalar(bias), 1 + 0x1p-12F};
  // Fusing would keep the product's 2^-24, and adding the addend first would lose it.
  finish_element(problem, 0, 0, 0, 1 + 0x1p-12F);
  EXPECT_EQ(out, 0x1p-30F);
}

TEST(Epilogue, AppliesTheWeightScaleBeforeTheActivationScale) {
  float x_scales[] = {0, 0x1p100F, 0};
  float w_scales[] = {0, 0, 0x1p-100F};
  float out = 0;
  GemmProblem problem;
  problem.x.format = problem.w.format = formats::kFp8Row;
  problem.x.scales = {x_scales, NG_FLOAT32, 0, 1};
  problem.w.scales = {w_scales, NG_FLOAT32, 0, 1};
  problem.epilogue.out = scalar(out);
  finish_element(problem, 0, 1, 2, 0x1p50F);  // The other order overflows.
  EXPECT_EQ(out, 0x1p50F);
}

}  // namespace
}  // namespace ng
