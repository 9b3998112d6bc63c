/* Grouped products, and the mixture-of-experts layer. Both run the kernels of the block-scaled
 * GEMM, take its scales, and need scratch. Their offsets, counts and indices are INT32 or INT64,
 * are read on the device, and may hold any values. */
#ifndef NARROWGEMM_EXPERTS_H_
#define NARROWGEMM_EXPERTS_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Grouped block-scaled FP8 GEMM ----------------------------------------------------------- */

/* Multiplies each row of x by the weights of its group. Exactly one of `offsets`, `counts` and
 * `indices` says which that is. Rows of no group keep their output, unless stated. */
typedef struct ng_fp8_grouped_gemm_args {
  size_t size;
  ng_tensor x;       /* [M, K], or [G, M, K] with `counts`. FLOAT8_E4M3. */
  ng_tensor x_scale; /* [M, ceil(K/128)], or [G, M, ceil(K/128)]. */
  ng_tensor w;       /* [G, N, K], FLOAT8_E4M3. */
  ng_tensor w_scale; /* [G, ceil(N/128) or N, ceil(K/128)]. */
  /* [G]: the row before which each group ends. A group starts at the greatest earlier offset,
   * rounded up to `alignment`. Offsets are held to [0, M]. */
  ng_tensor offsets;
  ng_tensor counts;      /* [G]: the leading rows of x[g] that hold tokens, held to [0, M]. */
  ng_tensor indices;     /* [M]: each row's group. Outside [0, G), the row's output is zeros. */
  ng_tensor out;         /* [M, N], or [G, M, N]. FLOAT32, FLOAT16 or BFLOAT16. */
  int32_t alignment;     /* With `offsets` only. 0 is 1. */
  int32_t zero_gaps;     /* Likewise. Makes zeros of the rows that `alignment` skips. */
  int32_t expected_rows; /* Of a group; only a hint for the planner. 0 assumes that all M count. */
} ng_fp8_grouped_gemm_args;

NG_API ng_status ng_fp8_grouped_gemm(const ng_fp8_grouped_gemm_args* args, const ng_call* call);
NG_API ng_status ng_fp8_grouped_gemm_plan(const ng_fp8_grouped_gemm_args* args, const ng_call* call,
                                          ng_plan* plan);

/* ---- The expert layer ------------------------------------------------------------------------ */

/* out[t] = sum_j expert_weights[t,j] * down(silu(gate(x[t])) * up(x[t])), with the weights of
 * expert expert_ids[t,j] - first_expert, added in the order of j. A slot whose expert is outside
 * [0, E) adds nothing. Both products take their input quantised to FP8 in groups of 128, and round
 * their result to BFLOAT16.
 *
 * A forced kernel runs both products. A plan names the first one's, and has the whole scratch. */
typedef struct ng_fp8_experts_args {
  size_t size;
  ng_tensor x;              /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor expert_ids;     /* [T, top_k]. */
  ng_tensor expert_weights; /* [T, top_k], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor w_gate_up;      /* [E, 2I, H], FLOAT8_E4M3, the gate's rows first. E is at most 4096. */
  ng_tensor w_gate_up_scale; /* [E, ceil(2I/128) or 2I, ceil(H/128)]. */
  ng_tensor w_down;          /* [E, H, I], FLOAT8_E4M3. */
  ng_tensor w_down_scale;    /* [E, ceil(H/128) or H, ceil(I/128)]. */
  ng_tensor out;             /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. It may be `x` itself. */
  int32_t first_expert;      /* The id of the expert whose weights come first. */
  int32_t expected_rows;     /* Tokens of an expert; a hint. 0 assumes that every id is local. */
} ng_fp8_experts_args;

NG_API ng_status ng_fp8_experts(const ng_fp8_experts_args* args, const ng_call* call);
NG_API ng_status ng_fp8_experts_plan(const ng_fp8_experts_args* args, const ng_call* call,
                                     ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_EXPERTS_H_ */
