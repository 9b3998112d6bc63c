/* The steps that precede a GEMM in a model, each fused with the FP8 quantiser.
 *
 * A step is computed in FP32 and rounded once to the dtype of x. That value is what is quantised,
 * as by ng_quantize_fp8, so fusing changes no bit. A row's result depends on no other row. */
#ifndef NARROWGEMM_PROLOGUE_H_
#define NARROWGEMM_PROLOGUE_H_

#include "narrowgemm/base.h"
#include "narrowgemm/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

/* RMSNorm: s / sqrt(mean(s * s) + eps) * weight, along each row. s is x, or x + residual rounded to
 * the dtype of x. Where the norm is optional, all zeros is none. */
typedef struct ng_norm {
  ng_tensor weight;   /* [K], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor residual; /* Optional: [M, K], of the dtype of x. */
  /* With `residual`, and like it: receives s. It may be `residual` or x itself. */
  ng_tensor residual_out;
  const float* eps; /* On the host. NULL is 1e-6. */
  int32_t gemma;    /* Multiplies by 1 + weight. */
} ng_norm;

/* Of a gate g and its u, with S for the sigmoid. Later releases add values. */
typedef enum ng_function {
  NG_FUNCTION_NONE = 0,
  NG_FUNCTION_SWIGLU = 1,  /* g * S(g) * u */
  NG_FUNCTION_GPT_OSS = 2, /* g * S(alpha * g) * (u + 1) */
  /* beta * tanh(g / beta) * S(g) * linear_beta * tanh(u / linear_beta) */
  NG_FUNCTION_SITU = 3,
  NG_FUNCTION_GEGLU = 4,      /* g / 2 * (1 + erf(g / sqrt(2))) * u */
  NG_FUNCTION_GEGLU_TANH = 5, /* g / 2 * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) * u */
  NG_FUNCTION_RELU2 = 6       /* max(u, 0)^2, with no gate. */
} ng_function;

/* An activation, from rows of 2K elements to rows of K; without a gate, from K to K. Its numbers
 * are on the host, and are positive. */
typedef struct ng_activation {
  int32_t function;    /* An ng_function. */
  int32_t interleaved; /* Gates are the even elements of a row, and not its first half. */
  /* First holds g below this, and u within +- this. NULL is 7 for GPT_OSS, and else infinity. */
  const float* limit;
  const float* alpha;       /* NULL is 1.702. */
  const float* beta;        /* NULL is 4. */
  const float* linear_beta; /* NULL is 25. Infinity leaves u as it is. */
} ng_activation;

/* Where a step's [M, K] result goes, in a format that ng_matmul takes for x.
 *
 *   format      codes                          scale
 *   16BIT       FLOAT32, FLOAT16 or BFLOAT16   absent
 *   FP8_ROW     FLOAT8_E4M3                    [M, 1], or absent with `given_scale`
 *   FP8_1X128   FLOAT8_E4M3                    [M, ceil(K/128)]
 *   FP8_1X32    FLOAT8_E4M3                    [M, ceil(K/32)]
 */
typedef struct ng_step_output {
  ng_tensor codes;
  ng_tensor scale;       /* FLOAT32. */
  ng_tensor given_scale; /* Optional: FLOAT32, one element. It is read on the device. */
  int32_t format;        /* An ng_format. */
  int32_t pow2_scales;   /* Raises each scale that is found to a power of two. */
} ng_step_output;

typedef struct ng_rms_norm_args {
  size_t size;
  ng_tensor x; /* [M, K], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_norm norm;
  ng_step_output out;
} ng_rms_norm_args;

NG_API ng_status ng_rms_norm(const ng_rms_norm_args* args, const ng_call* call);
NG_API ng_status ng_rms_norm_plan(const ng_rms_norm_args* args, const ng_call* call, ng_plan* plan);

typedef struct ng_activate_args {
  size_t size;
  ng_tensor x; /* [M, 2K], or [M, K] without a gate. FLOAT32, FLOAT16 or BFLOAT16. */
  ng_activation activation;
  ng_step_output out;
} ng_activate_args;

NG_API ng_status ng_activate(const ng_activate_args* args, const ng_call* call);
NG_API ng_status ng_activate_plan(const ng_activate_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_PROLOGUE_H_ */
