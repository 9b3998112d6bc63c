// The weight decoders, against the formats' definitions.
#include <gtest/gtest.h>

#include <cmath>

#include "core/nvfp4.hpp"
#include "cuda/common/decode/e4m3.hpp"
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

}  // namespace
}  // namespace ng::decode
