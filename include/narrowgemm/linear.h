/* The linear layer, from input that is not yet quantised. */
#ifndef NARROWGEMM_LINEAR_H_
#define NARROWGEMM_LINEAR_H_

#include "narrowgemm/base.h"
#include "narrowgemm/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What x becomes before it meets the weights. Later releases add values. */
typedef enum ng_activations {
  /* With `input_scale`, FP8_TENSOR for FP8 weights and NVFP4 for NVFP4 weights. Without it,
   * FP8_GROUP for block-scaled FP8 weights, FP8_TOKEN for FP8_ROW weights, and otherwise 16BIT. */
  NG_ACTIVATIONS_DEFAULT = 0,
  /* For 16BIT and NVFP4 weights: x as it is, FLOAT16 or BFLOAT16. */
  NG_ACTIVATIONS_16BIT = 1,
  /* For block-scaled FP8 weights: a scale for each token and each block of K. */
  NG_ACTIVATIONS_FP8_GROUP = 2,
  /* For any FP8 weights: a scale for each token. */
  NG_ACTIVATIONS_FP8_TOKEN = 3,
  /* For any FP8 weights: one scale, which is `input_scale` or else is found from all of x. */
  NG_ACTIVATIONS_FP8_TENSOR = 4,
  /* For NVFP4 weights: NVFP4, with `input_scale` as its global scale. */
  NG_ACTIVATIONS_NVFP4 = 5
} ng_activations;

/* out[i,j] = sum_k x[i,k] * w[j,k] + bias[j] + addend[i,j], with x quantised as by ng_quantize_fp8
 * under NG_SCALE_AMAX or by ng_quantize_nvfp4, and then multiplied as by ng_matmul.
 *
 * The quantised x lies in the scratch. A forced kernel runs the GEMM. A plan names the GEMM's
 * kernel, and has the whole scratch. */
typedef struct ng_linear_args {
  size_t size;
  ng_tensor x;           /* [M, K], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_operand w;          /* [N, K]. */
  ng_tensor input_scale; /* Optional: FLOAT32, one element. It is read on the device. */
  ng_tensor bias;        /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor addend;      /* Optional: [M, N], likewise. It may be `out` itself. */
  ng_tensor out;         /* [M, N], FLOAT32, FLOAT16 or BFLOAT16. */
  int32_t activations;   /* An ng_activations. */
  int32_t pow2_scales;   /* Raises each FP8 scale that is found from x to a power of two. */
} ng_linear_args;

NG_API ng_status ng_linear(const ng_linear_args* args, const ng_call* call);
NG_API ng_status ng_linear_plan(const ng_linear_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_LINEAR_H_ */
