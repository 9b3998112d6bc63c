/* The mixture-of-experts layer, for weights of any format. */
#ifndef NARROWGEMM_MOE_H_
#define NARROWGEMM_MOE_H_

#include "narrowgemm/base.h"
#include "narrowgemm/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out[t] = scale * sum_j expert_weights[t,j] * down(silu(gate(x[t])) * up(x[t])), added in the
 * order of j and rounded once. The weights are those of expert expert_ids[t,j] - first_expert, or
 * of expert_map[expert_ids[t,j]]. A slot whose id is outside the map, or whose expert is outside
 * [0, E), adds nothing. The formats of the two weights must share a row of the table above.
 *
 * Block-scaled FP8 weights meet their input quantised to FP8 in groups of 128, and FP8_ROW weights
 * meet it quantised by row; both GEMMs then round their result to BFLOAT16. With other weights,
 * inputs and results are 16-bit: of the dtype of 16-bit weights, or for NVFP4 weights FLOAT16 if x
 * is, and otherwise BFLOAT16. Weights with a scale for each 32 of K are NG_UNSUPPORTED.
 *
 * A forced kernel runs both GEMMs. A plan names the first one's, and has the whole scratch. */
typedef struct ng_moe_args {
  size_t size;
  ng_tensor x;              /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor expert_ids;     /* [T, top_k], INT32 or INT64. */
  ng_tensor expert_weights; /* [T, top_k], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_operand w_gate_up;     /* [E, 2I, H], the gate's rows first. E is at most 4096. */
  ng_operand w_down;        /* [E, H, I]. */
  ng_tensor out;            /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. It may be `x` itself. */
  int32_t first_expert;     /* The id of the expert whose weights come first. 0 with a map. */
  /* Tokens of an expert; a hint. 0 assumes an even choice among the map's experts, or the E. */
  int32_t expected_rows;
  ng_tensor expert_map; /* Optional: [all experts], INT32 or INT64. It is read on the device. */
  const float* scale;   /* On the host. NULL is 1. */
} ng_moe_args;

NG_API ng_status ng_moe(const ng_moe_args* args, const ng_call* call);
NG_API ng_status ng_moe_plan(const ng_moe_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_MOE_H_ */
