// The weight decoders, against the formats' definitions.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "core/nvfp4.hpp"
#include "cuda/common/decode/e4m3.hpp"
#include "cuda/common/decode/groups.hpp"
#include "cuda/common/decode/int4.hpp"
#include "cuda/common/decode/mxfp4.hpp"
#include "cuda/common/decode/nvfp4.hpp"

namespace ng::decode {
namespace {

template <ng_dtype kType>
float half_of(uint32_t pair, int half) {
  const auto bits = static_cast<uint16_t>(pair >> 16 * half);
  return kType == NG_BFLOAT16 ? bf16_to_float(bits) : f16_to_float(bits);
}

bool same(float found, float expected) {
  return std::isnan(expected) ? std::isnan(found) : float_to_bits(found) == float_to_bits(expected);
}

TEST(Decode, EveryPairOfE4m3CodesIsExactOrNan) {
  for (uint32_t codes = 0; codes < 0x10000; ++codes) {
    const uint32_t place = codes % 8;
    uint32_t words[] = {~codes, ~codes, ~codes, ~codes};
    words[place / 2] = place % 2 == 0 ? codes | ~codes << 16 : codes << 16 | (~codes & 0xFFFF);
    const uint32_t pair = E4m3::run(words).pairs[place];
    for (int half = 0; half < 2; ++half) {
      const float expected = e4m3_to_float(static_cast<uint8_t>(codes >> 8 * half));
      ASSERT_TRUE(same(half_of<NG_FLOAT16>(pair, half) * E4m3::kDeficit, expected)) << codes;
      if (std::isnan(expected)) break;
    }
  }
}

// Each code in each place of a block, among its complements, by each of the three ways.
template <ng_dtype kType>
void expect_exact_nvfp4() {
  using Decoder = Nvfp4<kType>;
  for (uint32_t scale = 0; scale < 0x100; ++scale) {
    const int which = scale % 2;
    const uint32_t bytes = (0xFFFF ^ (scale ^ 0xFF) << 8 * which) & Decoder::kScaleBits * 0x101;
    const uint32_t scales = Decoder::scales(bytes);
    for (uint32_t code = 0; code < 16; ++code) {
      const float expected =
          e2m1_to_float(code) * nvfp4_scale_to_float(static_cast<uint8_t>(scale));
      for (int place = 0; place < 16; ++place) {
        uint32_t words[] = {~(code * 0x11111111), ~(code * 0x11111111)};
        const uint32_t word = words[place / 8] ^= 0xFU << 4 * (place % 8);
        const uint32_t apart = Decoder::apart(word, place % 4);
        const uint32_t neighbours = Decoder::neighbours(word, place % 8 / 2);
        for (const float found :
             {half_of<kType>(scale_pair<kType>(apart, scales, which), place % 8 / 4),
              half_of<kType>(scale_pair<kType>(neighbours, scales, which), place % 2),
              half_of<kType>(Decoder::run(words, scale).pairs[place / 2], place % 2)}) {
          ASSERT_TRUE(same(found * Decoder::kDeficit, expected))
              << "code " << code << " in place " << place << " under scale " << scale;
        }
      }
    }
  }
}

TEST(Decode, EveryNvfp4CodeUnderEveryScaleIsExactInBf16) { expect_exact_nvfp4<NG_BFLOAT16>(); }

TEST(Decode, EveryNvfp4CodeUnderEveryScaleIsExactInFp16) { expect_exact_nvfp4<NG_FLOAT16>(); }

// A word with the code in that place, among its complements.
uint32_t word_with(uint32_t code, int place) { return ~(code * 0x11111111) ^ 0xFU << 4 * place; }

// In FP64, since the greatest weights are beyond FP32.
void expect_mxfp4(double found, uint32_t code, uint32_t scale) {
  const double expected = std::ldexp(double{e2m1_to_float(code)}, static_cast<int>(scale) - 127);
  ASSERT_TRUE(scale == 255 ? std::isnan(found) : found == expected)
      << "code " << code << " under scale " << scale << " gives " << found;
}

TEST(Decode, EveryMxfp4ScaleFoldsExactlyIntoEveryCodeInBf16) {
  using Mxfp4 = Decoder<NG_FORMAT_MXFP4, NG_BFLOAT16>;
  for (uint32_t bytes = 0; bytes < 0x10000; ++bytes) {
    const uint32_t code = bytes / 7 % 16;
    const int place = static_cast<int>(bytes / 3 % 8);
    const uint32_t unscaled = Mxfp4::apart(word_with(code, place), place % 4);
    for (int which = 0; which < 2; ++which) {
      uint32_t pair = scale_pair<NG_BFLOAT16>(unscaled, Mxfp4::scales(bytes), which);
      if (Mxfp4::exceeds(bytes) != 0)
        pair = scale_pair<NG_BFLOAT16>(pair, Mxfp4::excess(bytes), which);
      ASSERT_NO_FATAL_FAILURE(
          expect_mxfp4(double{half_of<NG_BFLOAT16>(pair, place / 4)} * Mxfp4::kDeficit, code,
                       bytes >> 8 * which & 0xFF));
    }
  }
}

template <ng_dtype kType>
void expect_exact_unscaled_mxfp4() {
  using Mxfp4 = UnscaledMxfp4<kType>;
  for (uint32_t turn = 0; turn < 256 * 16 * 8; ++turn) {
    const uint32_t scale = turn % 256;
    const uint32_t code = turn / 256 % 16;
    const int place = static_cast<int>(turn / 4096);
    const uint32_t word = word_with(code, place);
    const double factor = double{Mxfp4::scale(~(~scale << 16 & 0xFF0000), false)} * Mxfp4::kDeficit;
    for (const float found : {half_of<kType>(Mxfp4::apart(word, place % 4, 0), place / 4),
                              half_of<kType>(Mxfp4::neighbours(word, place / 2, 0), place % 2)}) {
      ASSERT_NO_FATAL_FAILURE(expect_mxfp4(found * factor, code, scale));
    }
  }
}

TEST(Decode, EveryMxfp4CodeAndScaleIsExactApart) {
  expect_exact_unscaled_mxfp4<NG_BFLOAT16>();
  expect_exact_unscaled_mxfp4<NG_FLOAT16>();
}

TEST(Decode, EveryMxfp4CodeIsExactInE4m3JustWhereTheWindowHoldsItsScale) {
  using Mxfp4 = Decoder<NG_FORMAT_MXFP4, NG_FLOAT8_E4M3>;
  for (uint32_t turn = 0; turn < 0x10000; ++turn) {
    const uint32_t own = turn % 256;
    const uint32_t others = turn / 256;
    const uint32_t shift = turn / 5 % 4 * 8;
    const Mxfp4::Window window = Mxfp4::window(others * 0x01010101 ^ (others ^ own) << shift);
    ASSERT_EQ(window.top, std::max(own, others));
    ASSERT_EQ(window.holds_all(), window.top - std::min(own, others) <= 11);
    for (uint32_t code = 0; code < 16 && window.holds_all() && others != 255; ++code) {
      const int place = static_cast<int>((code + turn) % 4);
      const uint32_t four = Mxfp4::four(word_with(code, place), window.drops >> shift & 0xFF);
      const double found = e4m3_to_float(static_cast<uint8_t>(four >> 8 * place));
      ASSERT_NO_FATAL_FAILURE(expect_mxfp4(found * Mxfp4::scale(window.top), code, own));
    }
  }
}

template <ng_dtype kType>
void expect_exact_int4() {
  using Int4 = Decoder<NG_FORMAT_INT4, kType>;
  for (uint32_t turn = 0; turn < 16 * 16 * 8; ++turn) {
    const uint32_t zero = turn % 16;
    const uint32_t code = turn / 16 % 16;
    const int place = static_cast<int>(turn / 256);
    const uint32_t word = word_with(code, place);
    const float expected = static_cast<float>(code) - static_cast<float>(zero);
    ASSERT_EQ(half_of<kType>(Int4::apart(word, place % 4, zero * 0x10001), place / 4), expected);
    ASSERT_EQ(half_of<kType>(Int4::neighbours(word, place / 2, zero * 0x10001), place % 2),
              expected);
  }
}

TEST(Decode, EveryInt4CodeLessEveryZeroPointIsExact) {
  expect_exact_int4<NG_BFLOAT16>();
  expect_exact_int4<NG_FLOAT16>();
}

// One row's scales reach a stage of eight blocks as the Hopper loaders copy them, among NaN.
void expect_each_blocks_own_scale(ng_dtype dtype, int size, int k, bool has_zero_points) {
  const int count = k / size;
  std::vector<uint8_t> scales(static_cast<size_t>(count) * element_bytes(dtype));
  std::vector<uint8_t> zeros(count);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<uint8_t>(i * 7 % 101 + 1);
  for (size_t i = 0; i < zeros.size(); ++i) zeros[i] = static_cast<uint8_t>(i * 37);
  Operand w{.codes = {}, .scales = {scales.data(), dtype, 0, 0, 1}, .format = formats::kInt4};
  w.group_size = size;
  if (has_zero_points) w.zero_points = {zeros.data(), NG_UINT8, 0, 0, 1};
  const Groups groups = groups_of(w, k);

  for (int block = 0; block < round_up(k / 32, 8); ++block) {
    const auto word = [&](const std::vector<uint8_t>& row, int shift) {
      std::vector<uint32_t> stage(4, ~0U);
      const int first = 4 * groups.word_of(block / 8 * 8, shift);
      const int bytes = groups.bytes_before(block / 8 * 8 + 8, shift) - first;
      EXPECT_TRUE(bytes > 0 && bytes <= (shift == 0 ? 8 : 16) && first + bytes <= std::ssize(row));
      std::memcpy(stage.data(), &row.at(first), std::clamp(bytes, 0, 16));
      return stage.at(groups.word_of(block % 8, shift));
    };
    const uint32_t moved = groups.scale(word(scales, groups.scale_size), block);
    const float scale = Decoder<NG_FORMAT_INT4, NG_FLOAT16>::scale(moved, groups.is_f16);
    const int index = block * 32 / size;
    ASSERT_EQ(scale, index < count ? load_group_scale(w, 0, 0, index) : 0) << block;
    if (index >= count) continue;
    ASSERT_EQ(groups.zero_points(word(zeros, 0), block),
              load_zero_point(w, 0, 0, index) * 0x10001U);
  }
}

TEST(Decode, EachBlockGetsTheScaleAndZeroPointOfItsGroup) {
  for (const ng_dtype dtype : {NG_BFLOAT16, NG_FLOAT16, NG_FLOAT32}) {
    for (const int size : {32, 64, 128, 256, 512, 1024, 2880}) {
      if (dtype == NG_FLOAT32 && size == 32) continue;
      for (int count = 1; count <= (size == 2880 ? 1 : 19); ++count) {
        SCOPED_TRACE(testing::Message() << dtype << ": " << count << " groups of " << size);
        ASSERT_NO_FATAL_FAILURE(
            expect_each_blocks_own_scale(dtype, size, size * count, count % 3 != 0));
      }
    }
  }
}

}  // namespace
}  // namespace ng::decode
