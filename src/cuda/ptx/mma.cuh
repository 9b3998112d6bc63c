// Warp-level tensor-core products with FP32 sums, and their operands' loads, on SM80 and later.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Loads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8, aligned
// to 16 bytes, and receives from each matrix the pair l % 4 of row l / 4.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&pairs)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// Transposes an 8 x 8 matrix of halves, of which lane l holds the pair l % 4 of row l / 4.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#define NG_MMA(shape_and_types)                                                   \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16, 8] += a[16, 16] * b[8, 16]^T, with BF16 or FP16 operands.
template <bool kBf16>
__device__ __forceinline__ void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  if constexpr (kBf16) {
    NG_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    NG_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  }
}

// d[16, 8] += a[16, 32] * b[8, 32]^T, with E4M3 operands. It needs SM89, and traps in older code.
__device__ __forceinline__ void mma_m16n8k32_e4m3(float (&d)[4], const uint32_t (&a)[4],
                                                  uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  NG_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
#else
  __trap();
#endif
}

#undef NG_MMA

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
