/* The GEMM, for operands of any format. The functions of gemm.h, ng_fp8_grouped_gemm and
 * ng_nvfp4_gemm are its short forms for one format each. */
#ifndef NARROWGEMM_MATMUL_H_
#define NARROWGEMM_MATMUL_H_

#include "narrowgemm/base.h"
#include "narrowgemm/nvfp4.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Operands -------------------------------------------------------------------------------- */

/* How a matrix of R rows and K elements is stored. In a stack of G matrices, `codes` and `scale`
 * have a leading dimension G. Later releases add values. */
typedef enum ng_format {
  /* codes: [R, K], BFLOAT16 or FLOAT16. No scale. */
  NG_FORMAT_16BIT = 0,
  /* codes: [R, K], FLOAT8_E4M3. scale: FLOAT32, [R], [R, 1] or one element; in a stack, [G, R, 1],
   * [G, 1, 1] or one element. */
  NG_FORMAT_FP8_ROW = 1,
  /* codes: likewise. scale: [R, ceil((k_offset + K)/128)], FLOAT32, or INT32 words that each pack
   * four UE8M0 scales along K, lowest byte first. */
  NG_FORMAT_FP8_1X128 = 2,
  /* Likewise, with ceil((row_offset + R)/128) rows of scales. */
  NG_FORMAT_FP8_128X128 = 3,
  /* codes: [R, K/2], UINT8, and scales in `scale_layout`, as nvfp4.h describes them. */
  NG_FORMAT_NVFP4 = 4,
  /* As FP8_1X128, with ceil(K/32) scales in a row and no offsets. The scales may also be UINT8,
   * each a UE8M0 byte e that means 2^(e - 127), or NaN if it is 255. With those it is MXFP8. */
  NG_FORMAT_FP8_1X32 = 5,
  /* Likewise, with ceil(R/32) rows of scales. */
  NG_FORMAT_FP8_32X32 = 6,
  /* codes: as NVFP4's, with K a multiple of 32. scale: [R, K/32] UE8M0 bytes, UINT8, in
   * `scale_layout`. */
  NG_FORMAT_MXFP4 = 7,
  /* codes: [R, K/2], UINT8, of two unsigned codes each, with even k in the low four bits. scale:
   * [R, K/group_size], BFLOAT16 or FLOAT16. A tiled `scale_layout` orders the scales' bytes, so
   * that a row is padded to a multiple of two scales. */
  NG_FORMAT_INT4 = 8
} ng_format;

/* A matrix, or a stack of them, whose element means exactly
 * (code - zero_point) * scale / global_scale. */
typedef struct ng_operand {
  ng_tensor codes;
  ng_tensor scale;
  /* NVFP4 only, and 1 if absent: FLOAT32, one element or [G]. It is read on the device. */
  ng_tensor global_scale;
  int32_t format;       /* An ng_format. */
  int32_t scale_layout; /* The 4-bit formats only: an ng_scale_layout. */
  /* Where a shard of FP8 weights starts within its first scale block of 128: 0 or 64. */
  int32_t row_offset;
  int32_t k_offset;
  /* INT4 only, and 8 if absent: [R, K/group_size], UINT8, in `scale_layout`. The low four bits of
   * each byte count. */
  ng_tensor zero_point;
  int32_t group_size; /* INT4 only: a multiple of 32 that divides K. */
} ng_operand;

/* ---- The GEMM -------------------------------------------------------------------------------- */

/* out[i,j] = alpha * device_alpha * sum_k x[i,k] * w[j,k] + bias[j] + addend[i,j], summed in FP32
 * and rounded once. The formats pair as follows, and any other pair is NG_UNSUPPORTED.
 *
 *   w                          x                          Kernels of
 *   16BIT                      16BIT, of the same dtype   "gemm"
 *   FP8_ROW                    FP8_ROW                    "fp8_scaled_gemm"
 *   FP8_1X128 or FP8_128X128   FP8_1X128                  "fp8_block_gemm"
 *   FP8_1X32 or FP8_32X32      FP8_1X32                   "fp8_block_gemm"
 *   NVFP4                      NVFP4 or 16BIT             "nvfp4_gemm"
 *   MXFP4                      16BIT, FP8_1X128, FP8_1X32 "w4_gemm"
 *   INT4                       16BIT                      "w4_gemm"
 *
 * At most one of `offsets`, `counts` and `indices` says which rows meet which of G weights. They
 * are INT32 or INT64, are read on the device, and may hold any values. Rows of no group keep their
 * output, unless stated. Every call but a dense one may need scratch.
 *
 *                        x            w                       out
 *   dense                [M, K]       [N, K]                  [M, N]
 *   batched              [G, M, K]    [G, N, K] or [N, K]     [G, M, N]
 *   counts               [G, M, K]    [G, N, K]               [G, M, N]
 *   offsets or indices   [M, K]       [G, N, K]               [M, N]
 */
typedef struct ng_matmul_args {
  size_t size;
  ng_operand x;
  ng_operand w;
  /* [G]: the row before which each group ends. A group starts at the greatest earlier offset,
   * rounded up to `alignment`. Offsets are held to [0, M]. */
  ng_tensor offsets;
  ng_tensor counts;       /* [G]: the leading rows of x[g] that hold tokens, held to [0, M]. */
  ng_tensor indices;      /* [M]: each row's group. Outside [0, G), the row's output is zeros. */
  ng_tensor bias;         /* Optional: [N] or [G, N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor addend;       /* Optional: of the shape of `out`, likewise. It may be `out` itself. */
  ng_tensor device_alpha; /* Optional, with NVFP4 weights: FLOAT32, one element or [G]. */
  ng_tensor out;          /* FLOAT32, FLOAT16 or BFLOAT16. */
  const float* alpha;     /* On the host. NULL is 1. */
  int32_t alignment;      /* With `offsets` only. 0 is 1. */
  int32_t zero_gaps;      /* Likewise. Makes zeros of the rows that `alignment` skips. */
  int32_t expected_rows;  /* Of a group; only a hint for the planner. 0 assumes that all M count. */
  int32_t fast_accumulation; /* As in ng_fp8_scaled_gemm. Other formats ignore it. */
} ng_matmul_args;

NG_API ng_status ng_matmul(const ng_matmul_args* args, const ng_call* call);
NG_API ng_status ng_matmul_plan(const ng_matmul_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_MATMUL_H_ */
