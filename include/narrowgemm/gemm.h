/* The dense matrix products. */
#ifndef NARROWGEMM_GEMM_H_
#define NARROWGEMM_GEMM_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Block-scaled FP8 GEMM ------------------------------------------------------------------- */

/* out[i,j] = alpha * sum_k x[i,k] * x_scale[i, k/128] * w[j,k] * w_scale[(n_offset + j)/128,
 * (k_offset + k)/128] + bias[j] + addend[i,j], summed in FP32 and rounded once.
 *
 * Scales are FLOAT32, or INT32 words that each pack four UE8M0 scales along K, lowest byte first.
 */
typedef struct ng_fp8_block_gemm_args {
  size_t size;
  ng_tensor x;        /* [M, K], FLOAT8_E4M3. */
  ng_tensor x_scale;  /* [M, ceil(K/128)]. */
  ng_tensor w;        /* [N, K], FLOAT8_E4M3. */
  ng_tensor w_scale;  /* [ceil((n_offset + N)/128) or N, ceil((k_offset + K)/128)]. */
  ng_tensor bias;     /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor addend;   /* Optional: [M, N], likewise. It may be `out` itself. */
  ng_tensor out;      /* [M, N], likewise. */
  const float* alpha; /* On the host. NULL is 1. */
  int32_t n_offset;   /* Where `w` starts within its first scale block: 0 or 64. */
  int32_t k_offset;
} ng_fp8_block_gemm_args;

NG_API ng_status ng_fp8_block_gemm(const ng_fp8_block_gemm_args* args, const ng_call* call);
NG_API ng_status ng_fp8_block_gemm_plan(const ng_fp8_block_gemm_args* args, const ng_call* call,
                                        ng_plan* plan);

/* ---- FP8 GEMM with scales per tensor, token or channel --------------------------------------- */

/* out[i,j] = x_scale[i] * (w_scale[j] * sum_k x[i,k] * w[j,k]) + bias[j], in FP32 and rounded once.
 */
typedef struct ng_fp8_scaled_gemm_args {
  size_t size;
  ng_tensor x;       /* [M, K], FLOAT8_E4M3. */
  ng_tensor x_scale; /* [M], [M, 1] or one element, FLOAT32. */
  ng_tensor w;       /* [N, K], FLOAT8_E4M3. */
  ng_tensor w_scale; /* [N], [N, 1] or one element, FLOAT32. */
  ng_tensor bias;    /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor out;     /* [M, N], likewise. */
  /* Lets a kernel keep the whole sum in FP8 tensor cores, which hold about 14 bits of it. Ignored
   * in batch-invariant mode, and without NG_OPTION_ALLOW_FAST_ACCUMULATION. */
  int32_t fast_accumulation;
} ng_fp8_scaled_gemm_args;

NG_API ng_status ng_fp8_scaled_gemm(const ng_fp8_scaled_gemm_args* args, const ng_call* call);
NG_API ng_status ng_fp8_scaled_gemm_plan(const ng_fp8_scaled_gemm_args* args, const ng_call* call,
                                         ng_plan* plan);

/* ---- 16-bit GEMM, tuned for few tokens ------------------------------------------------------- */

/* out[i,j] = sum_k x[i,k] * w[j,k] + bias[j], summed in FP32 and rounded once. */
typedef struct ng_gemm_args {
  size_t size;
  ng_tensor x;    /* [M, K], BFLOAT16 or FLOAT16. */
  ng_tensor w;    /* [N, K], of the same dtype. */
  ng_tensor bias; /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor out;  /* [M, N], likewise. */
} ng_gemm_args;

NG_API ng_status ng_gemm(const ng_gemm_args* args, const ng_call* call);
NG_API ng_status ng_gemm_plan(const ng_gemm_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_GEMM_H_ */
