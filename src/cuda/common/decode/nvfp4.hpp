// The decoder of NVFP4.
//
// A moved code is its value times 2^-14 in FP16, or 2^-126 in BF16. The scale is raised as far as
// its format allows, by 2^7 or 2^118. Their product has six significant bits and, in FP16, is a
// multiple of 2^-18, so it is exact.
#pragma once

#include "cuda/common/decode/e4m3.hpp"

namespace ng::decode {

template <ng_dtype kType>
struct Decoder<NG_FORMAT_NVFP4, kType> {
  static constexpr bool kBf16 = kType == NG_BFLOAT16;
  static constexpr bool kFoldsScale = true;
  static constexpr float kDeficit = kBf16 ? 0x1p8F : 0x1p7F;
  static constexpr uint32_t kScaleBits = 0x7F;  // The caller clears the others.

  // The two scales in the low half of `bytes`, raised.
  NG_HOST_DEVICE static uint32_t scales(uint32_t bytes) {
    const uint32_t pair = e4m3x2_to_f16x2(static_cast<uint16_t>(bytes));
    return multiply_pairs<kType>(kBf16 ? as_bf16(pair) : pair, kBf16 ? 0x7A807A80 : 0x58005800);
  }

  // Codes `pair` and `pair + 4` of a word, unscaled. They are 16 bits apart already, and two pairs
  // share the work of moving signs and magnitudes apart, so all four take 11 instructions.
  NG_HOST_DEVICE static uint32_t apart(uint32_t codes, int pair) {
    if constexpr (kBf16) {
      const uint32_t two = pair < 2 ? select_bits(0x88008800, codes << 8, codes << 2)
                                    : select_bits(0x88008800, codes, codes >> 6);
      return (pair % 2 == 0 ? two << 4 : two) & 0x81C081C0;
    } else {
      const uint32_t two = pair % 2 == 0 ? select_bits(0x80808080, codes << 4, codes << 1)
                                         : select_bits(0x80808080, codes, codes >> 3);
      return (pair < 2 ? two << 8 : two) & 0x8E008E00;
    }
  }

  // Codes 2 * pair and the next, unscaled.
  NG_HOST_DEVICE static uint32_t neighbours(uint32_t codes, int pair) {
    const uint32_t spread =
        ptx::prmt(codes & 0x0F0F0F0F, codes >> 4 & 0x0F0F0F0F, 0x8480 + 0x0101 * pair);
    return kBf16 ? spread * 0x1040 & 0x81C081C0 : (spread << 9 | spread << 12) & 0x8E008E00;
  }

  // A whole block under its scale, with what SM80 has.
  NG_HOST_DEVICE static Run run(const uint32_t (&words)[2], uint32_t byte) {
    const uint32_t low = E4m3::neighbours((byte & kScaleBits) * 0x0101, 0);
    const uint32_t scale =
        kBf16 ? ptx::prmt(float_to_bits(f16_to_float(static_cast<uint16_t>(low)) * 0x1p126F), 0,
                          0x3232)
              : multiply_pairs<kType>(low, 0x78007800);  // By 2^15.
    Run run{};
    for (int i = 0; i < 8; ++i) {
      run.pairs[i] = multiply_pairs<kType>(neighbours(words[i / 4], i % 4), scale);
    }
    return run;
  }

 private:
  // The bits of `a` where `mask` is set, and else those of `b`. Written with operators, it would be
  // folded into the masks that follow, and cost an instruction more for each of them.
  NG_HOST_DEVICE static uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    using ptx::kLopA, ptx::kLopB, ptx::kLopC;
    return ptx::lop3<(kLopA & kLopB) | (kLopC & ~kLopB)>(a, mask, b);
  }
};

template <ng_dtype kType>
using Nvfp4 = Decoder<NG_FORMAT_NVFP4, kType>;

}  // namespace ng::decode
