// The block-scaled FP4 product of sm_120a and sm_121a.
#pragma once

#include <cstdint>

namespace ng::ptx {

// d[16, 8] += a[16, 64] * b[8, 64]^T, with E2M1 operands. Byte q of a word of scales applies to
// elements [16q, 16q + 16). Lanes 4g and 4g + 1 supply those of rows g and g + 8 of a, and lane 4g
// those of row g of b.
__device__ __forceinline__ void mma_m16n8k64_nvfp4(float (&d)[4], const uint32_t (&a)[4],
                                                   uint32_t b0, uint32_t b1, uint32_t a_scales,
                                                   uint32_t b_scales) {
  asm volatile(
      "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
      ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "
      "%10, {0, 0}, %11, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), "r"(b_scales));
}

}  // namespace ng::ptx
