/* The linear layer and the MLP block, from input that is not yet quantised. */
#ifndef NARROWGEMM_LINEAR_H_
#define NARROWGEMM_LINEAR_H_

#include "narrowgemm/base.h"
#include "narrowgemm/lora.h"
#include "narrowgemm/matmul.h"
#include "narrowgemm/prologue.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What x becomes before it meets the weights. Later releases add values. */
typedef enum ng_activations {
  /* With `input_scale`, FP8_TENSOR for FP8 weights and NVFP4 for NVFP4 weights. Without it,
   * FP8_GROUP for block-scaled FP8 weights, FP8_TOKEN for FP8_ROW weights, and otherwise 16BIT. */
  NG_ACTIVATIONS_DEFAULT = 0,
  /* For 16BIT and 4-bit weights: x as it is, FLOAT16 or BFLOAT16. */
  NG_ACTIVATIONS_16BIT = 1,
  /* For block-scaled FP8 weights: a scale for each token and each block of K. For MXFP4 weights,
   * that block is 128. */
  NG_ACTIVATIONS_FP8_GROUP = 2,
  /* For FP8 or MXFP4 weights: a scale for each token. */
  NG_ACTIVATIONS_FP8_TOKEN = 3,
  /* For FP8 or MXFP4 weights: one scale, which is `input_scale` or else is found from all of x. */
  NG_ACTIVATIONS_FP8_TENSOR = 4,
  /* For NVFP4 weights: NVFP4, with `input_scale` as its global scale. */
  NG_ACTIVATIONS_NVFP4 = 5
} ng_activations;

/* out[i,j] = sum_k x[i,k] * w[j,k] + bias[j] + addend[i,j], with x quantised as by ng_quantize_fp8
 * under NG_SCALE_AMAX or by ng_quantize_nvfp4, and then multiplied as by ng_matmul.
 *
 * With `norm` or `activation`, x is first replaced by the result of ng_rms_norm or ng_activate, in
 * the quantiser's kernel. Before 16BIT activations it may then be FLOAT32 too, and is rounded to
 * the dtype of 16-bit weights, or else to BFLOAT16.
 *
 * The quantised x lies in the scratch. A forced kernel runs the GEMM. A plan names the GEMM's
 * kernel, and has the whole scratch. */
typedef struct ng_linear_args {
  size_t size;
  ng_tensor x;              /* [M, K], or [M, 2K] for a gate. FLOAT32, FLOAT16 or BFLOAT16. */
  ng_operand w;             /* [N, K]. */
  ng_tensor input_scale;    /* Optional: FLOAT32, one element. It is read on the device. */
  ng_tensor bias;           /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor addend;         /* Optional: [M, N], likewise. It may be `out` itself. */
  ng_tensor out;            /* [M, N], FLOAT32, FLOAT16 or BFLOAT16. */
  int32_t activations;      /* An ng_activations. */
  int32_t pow2_scales;      /* Raises each FP8 scale that is found from x to a power of two. */
  ng_norm norm;             /* Optional. */
  ng_activation activation; /* Optional, and not with a norm. */
  ng_lora lora;             /* Optional. Its update is added last, to the rounded result. */
} ng_linear_args;

NG_API ng_status ng_linear(const ng_linear_args* args, const ng_call* call);
NG_API ng_status ng_linear_plan(const ng_linear_args* args, const ng_call* call, ng_plan* plan);

/* out = down(activation(gate_up(norm(x)))), with the bits of two calls of ng_linear, between which
 * lies a result of the dtype of x. The two weights may have different formats.
 *
 * A forced kernel runs both GEMMs. A plan names the first one's, and has the whole scratch. */
typedef struct ng_mlp_args {
  size_t size;
  ng_tensor x;          /* [M, H], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_norm norm;         /* Optional. */
  ng_operand w_gate_up; /* [2I, H], or [I, H] for an activation without a gate. */
  ng_activation activation;
  ng_operand w_down;             /* [N, I]. */
  ng_tensor gate_up_input_scale; /* This and all below are as in ng_linear_args. */
  ng_tensor down_input_scale;
  ng_tensor gate_up_bias;
  ng_tensor down_bias;
  ng_tensor addend;
  ng_tensor out;       /* [M, N]. */
  int32_t activations; /* Of both GEMMs. */
  int32_t pow2_scales;
  int32_t add_input;    /* In place of `addend`, adds x, or its sum with the norm's residual. */
  ng_lora gate_up_lora; /* With an interleaved activation, it has one slice. */
  ng_lora down_lora;
} ng_mlp_args;

NG_API ng_status ng_mlp(const ng_mlp_args* args, const ng_call* call);
NG_API ng_status ng_mlp_plan(const ng_mlp_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_LINEAR_H_ */
