// The decoder from E4M3 to FP16, for GPUs without FP8 tensor cores.
#pragma once

#include "cuda/common/decode/decoder.hpp"
#include "cuda/ptx/bits.cuh"

namespace ng::decode {

struct E4m3 {
  static constexpr bool kFoldsScale = false;  // It is FP32.
  static constexpr float kDeficit = 0x1p8F;

  // Codes 2 * pair and the next of a word. A NaN may also spoil its neighbour, which is in the same
  // row and so meets only sums that are NaN anyway.
  NG_HOST_DEVICE static uint32_t neighbours(uint32_t codes, int pair) {
    constexpr uint32_t kFields = 0xBF80BF80;
    const uint32_t moved = ptx::prmt(codes, 0, pair == 0 ? 0x9180 : 0xB3A2) << 7;
    // Adding one to the magnitude carries into the exponent's top bit for NaN alone.
    // Written with operators, the choice of bits compiles to two instructions.
    using ptx::kLopA, ptx::kLopB, ptx::kLopC;
    return ptx::lop3<kLopA ^ (kLopB & ~kLopC)>(moved, moved + 0x00800080, kFields);
  }

  NG_HOST_DEVICE static Run run(const uint32_t (&words)[4]) {
    Run run{};
    for (int i = 0; i < 8; ++i) run.pairs[i] = neighbours(words[i / 2], i % 2);
    return run;
  }
};

}  // namespace ng::decode
