// The decoder of INT4.
//
// A code and its zero point each become the last bits of a number whose last place is 1, so their
// difference is exact. Its product with the scale would not be.
#pragma once

#include "cuda/common/decode/decoder.hpp"
#include "cuda/ptx/bits.cuh"

namespace ng::decode {

template <ng_dtype kType>
struct Decoder<NG_FORMAT_INT4, kType> {
  static constexpr bool kFoldsScale = false;
  static constexpr float kDeficit = 1;

  // Codes `pair` and `pair + 4` of a word. Each half of `zero_points` is their zero point.
  NG_HOST_DEVICE static uint32_t apart(uint32_t codes, int pair, uint32_t zero_points) {
    return centred(codes >> 4 * pair, zero_points);
  }

  // Codes 2 * pair and the next.
  NG_HOST_DEVICE static uint32_t neighbours(uint32_t codes, int pair, uint32_t zero_points) {
    return centred(ptx::prmt(codes, codes >> 4, 0x4400 + 0x1111 * pair), zero_points);
  }

  // From a scale of FP32, or one of 16 bits in the high half of a word.
  NG_HOST_DEVICE static float scale(uint32_t word, bool is_f16) {
    return is_f16 ? f16_to_float(static_cast<uint16_t>(word >> 16)) : bits_to_float(word);
  }

 private:
  static constexpr uint32_t kAnchors = kType == NG_BFLOAT16 ? 0x43004300 : 0x64006400;

  // Of the lowest code in each half.
  NG_HOST_DEVICE static uint32_t centred(uint32_t codes, uint32_t zero_points) {
    using ptx::kLopA, ptx::kLopB, ptx::kLopC;
    return subtract_pairs<kType>(ptx::lop3<(kLopA & kLopB) | kLopC>(codes, 0x000F000F, kAnchors),
                                 zero_points | kAnchors);
  }
};

}  // namespace ng::decode
