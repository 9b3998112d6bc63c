// What the decoders of E2M1 share. A moved code is its value times 2^-14 in FP16, or 2^-126 in
// BF16.
#pragma once

#include "cuda/common/decode/decoder.hpp"
#include "cuda/ptx/bits.cuh"

namespace ng::decode {

template <ng_dtype kType>
struct E2m1 {
  static constexpr bool kBf16 = kType == NG_BFLOAT16;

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

 private:
  // The bits of `a` where `mask` is set, and else those of `b`. Written with operators, it would be
  // folded into the masks that follow, and cost an instruction more for each of them.
  NG_HOST_DEVICE static uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    using ptx::kLopA, ptx::kLopB, ptx::kLopC;
    return ptx::lop3<(kLopA & kLopB) | (kLopC & ~kLopB)>(a, mask, b);
  }
};

}  // namespace ng::decode
