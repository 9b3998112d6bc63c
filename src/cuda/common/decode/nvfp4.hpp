// The decoder of NVFP4.
//
// The scale is raised as far as its format allows, by 2^7 in FP16 or 2^118 in BF16. Its product
// with a moved code has six significant bits and, in FP16, is a multiple of 2^-18, so it is exact.
#pragma once

#include "cuda/common/decode/e2m1.hpp"
#include "cuda/common/decode/e4m3.hpp"

namespace ng::decode {

template <ng_dtype kType>
struct Decoder<NG_FORMAT_NVFP4, kType> : E2m1<kType> {
  using E2m1<kType>::kBf16, E2m1<kType>::neighbours;
  static constexpr bool kFoldsScale = true;
  static constexpr bool kMayExceed = false;
  static constexpr float kDeficit = kBf16 ? 0x1p8F : 0x1p7F;
  static constexpr uint32_t kScaleBits = 0x7F;  // The caller clears the others.

  // The two scales in the low half of `bytes`, raised.
  NG_HOST_DEVICE static uint32_t scales(uint32_t bytes) {
    const uint32_t pair = e4m3x2_to_f16x2(static_cast<uint16_t>(bytes));
    return multiply_pairs<kType>(kBf16 ? as_bf16(pair) : pair, kBf16 ? 0x7A807A80 : 0x58005800);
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
};

template <ng_dtype kType>
using Nvfp4 = Decoder<NG_FORMAT_NVFP4, kType>;

}  // namespace ng::decode
