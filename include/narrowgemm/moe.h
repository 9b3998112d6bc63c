/* The mixture-of-experts layer, for weights of any format. */
#ifndef NARROWGEMM_MOE_H_
#define NARROWGEMM_MOE_H_

#include "narrowgemm/base.h"
#include "narrowgemm/linear.h"
#include "narrowgemm/lora.h"
#include "narrowgemm/matmul.h"
#include "narrowgemm/prologue.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out[t] = scale * sum_j expert_weights[t,j] * down(activation(gate_up(x[t]))) + addend[t], added
 * in the order of j and rounded once. The weights are those of expert expert_ids[t,j] -
 * first_expert, or of expert_map[expert_ids[t,j]]. A slot whose id is outside the map, or whose
 * expert is outside [0, E), adds nothing.
 *
 * An expert computes what ng_mlp does, and its two weights may have different formats. The results
 * of both GEMMs and of the activation are rounded to one 16-bit dtype, and so is an input that is
 * not quantised. That is the dtype of any 16-bit weights or adapters; FLOAT16 if x is and some
 * weights meet it unquantised; and otherwise BFLOAT16.
 *
 * A forced kernel runs both GEMMs. A plan names the first one's, and has the whole scratch. */
typedef struct ng_moe_args {
  size_t size;
  ng_tensor x;              /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor expert_ids;     /* [T, top_k], INT32 or INT64. */
  ng_tensor expert_weights; /* [T, top_k], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_operand w_gate_up;     /* [E, 2I, H], or [E, I, H] without a gate. E is at most 4096. */
  ng_operand w_down;        /* [E, H, I]. */
  ng_tensor out;            /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. It may be `x` itself. */
  int32_t first_expert;     /* The id of the expert whose weights come first. 0 with a map. */
  /* Tokens of an expert; a hint. 0 assumes an even choice among the map's experts, or the E. */
  int32_t expected_rows;
  /* All from here on is optional. */
  ng_tensor expert_map;     /* [all experts], INT32 or INT64. It is read on the device. */
  const float* scale;       /* On the host. NULL is 1. */
  ng_activation activation; /* NG_FUNCTION_NONE stands for NG_FUNCTION_SWIGLU. */
  ng_tensor gate_up_bias;   /* [E, 2I] or [E, I], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor down_bias;      /* [E, H], likewise. Where ranks share out I, only one gives it. */
  /* These three are FLOAT32, one element or [E], and are read on the device. The first multiplies
   * u before the activation, for gate and up whose global scales differ. */
  ng_tensor up_scale;
  ng_tensor gate_up_input_scale; /* The static scale of FP8_TENSOR activations. */
  ng_tensor down_input_scale;
  ng_tensor addend; /* [T, H], FLOAT32, FLOAT16 or BFLOAT16. It may be `out` itself. */
  /* An ng_activations for both GEMMs, other than NVFP4. FP8_TENSOR without a static scale is
   * FP8_TOKEN, so that no token depends on another. */
  int32_t activations;
  int32_t pow2_scales; /* Raises each FP8 scale that is found to a power of two. */
  /* The weight multiplies x[t], with a rounding to the dtype of x, and not the expert's result. */
  int32_t weigh_input;
  /* With either pool: [T], INT32 or INT64, each token's slot, or any other number for none. */
  ng_tensor adapters;
  /* With an interleaved activation, this has one slice. With `up_scale`, it has a slice for the
   * gate and one for up, and a `b` for each expert. */
  ng_expert_lora gate_up_lora;
  ng_expert_lora down_lora;
} ng_moe_args;

NG_API ng_status ng_moe(const ng_moe_args* args, const ng_call* call);
NG_API ng_status ng_moe_plan(const ng_moe_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_MOE_H_ */
