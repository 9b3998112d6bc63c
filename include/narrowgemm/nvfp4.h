/* NVFP4: the product, the quantiser and the layouts of the scales.
 *
 * A matrix of R rows and K elements, K a multiple of 16, is UINT8 [R, K/2]: E2M1 codes, with even k
 * in the low nibble. Each 16 elements of a row share an unsigned E4M3 scale, and the tensor has a
 * global scale G, so that an element means e2m1 * scale / G. A batch adds a leading dimension.
 *
 * Scales are UINT8 or FLOAT8_E4M3. In the linear layout they are [R, K/16], after the batch if
 * there is one, with a last stride of 1. In a tiled layout they are a contiguous tensor of any
 * shape that holds exactly the padded matrices.
 */
#ifndef NARROWGEMM_NVFP4_H_
#define NARROWGEMM_NVFP4_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ng_scale_layout {
  NG_SCALES_128X4 = 0, /* Tiles of 128 rows and 4 columns, with the rows 32 apart interleaved. */
  NG_SCALES_8X4 = 1,   /* Row-major tiles of 8 rows and 4 columns. */
  NG_SCALES_LINEAR = 2
} ng_scale_layout;

/* out[b,i,j] = alpha * device_alpha[b] * sum_k x[b,i,k] * w[b,j,k] + bias[j], where the elements
 * are e2m1 * scale. It is summed in FP32 and rounded once. The global scales belong in an alpha. */
typedef struct ng_nvfp4_gemm_args {
  size_t size;
  ng_tensor x;            /* [B?, M, K/2] UINT8, or [B?, M, K] FLOAT16 or BFLOAT16. */
  ng_tensor x_scale;      /* Given if and only if x is UINT8. */
  ng_tensor w;            /* [B?, N, K/2]. Without B, it and its scales serve the whole batch. */
  ng_tensor w_scale;      /* Of w. */
  ng_tensor device_alpha; /* Optional: FLOAT32, one element or [B]. */
  ng_tensor bias;         /* Optional: [N], FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor out;          /* [B?, M, N], likewise; with B if x has it. */
  const float* alpha;     /* On the host. NULL is 1. */
  int32_t x_scale_layout; /* An ng_scale_layout. */
  int32_t w_scale_layout;
} ng_nvfp4_gemm_args;

NG_API ng_status ng_nvfp4_gemm(const ng_nvfp4_gemm_args* args, const ng_call* call);
NG_API ng_status ng_nvfp4_gemm_plan(const ng_nvfp4_gemm_args* args, const ng_call* call,
                                    ng_plan* plan);

/* Sets a CUDA device's `nvfp4_checked`. Until it is set, "sm120_nvfp4" runs only when it is forced,
 * which is how a caller makes the check: force it on a product whose answer is known. */
NG_API ng_status ng_set_nvfp4_checked(int32_t device, int32_t passed);

/* For each 16 elements, in FP32: scale = e4m3(max|x| * (G * (1/6))), and the codes are
 * e2m1(x * (1 / (scale * (1/G)))), or zeros if the scale is 0. Padding becomes zeros. */
typedef struct ng_quantize_nvfp4_args {
  size_t size;
  ng_tensor x;            /* [B?, R, K], FLOAT32, FLOAT16, BFLOAT16 or FLOAT8_E4M3. */
  ng_tensor global_scale; /* G: FLOAT32, one element or [B?, R]. */
  ng_tensor codes;        /* Out: [B?, R, K/2]. */
  ng_tensor scale;        /* Out. */
  int32_t layout;         /* An ng_scale_layout. */
} ng_quantize_nvfp4_args;

NG_API ng_status ng_quantize_nvfp4(const ng_quantize_nvfp4_args* args, const ng_call* call);
NG_API ng_status ng_quantize_nvfp4_plan(const ng_quantize_nvfp4_args* args, const ng_call* call,
                                        ng_plan* plan);

/* out = e2m1 * scale / G in FP32, rounded to the type of out. */
typedef struct ng_dequantize_nvfp4_args {
  size_t size;
  ng_tensor codes;
  ng_tensor scale;
  ng_tensor global_scale; /* Optional; 1 if absent. */
  ng_tensor out;          /* [B?, R, K], FLOAT32, FLOAT16 or BFLOAT16. */
  int32_t layout;
} ng_dequantize_nvfp4_args;

NG_API ng_status ng_dequantize_nvfp4(const ng_dequantize_nvfp4_args* args, const ng_call* call);
NG_API ng_status ng_dequantize_nvfp4_plan(const ng_dequantize_nvfp4_args* args, const ng_call* call,
                                          ng_plan* plan);

/* Copies the scales of `batch` matrices into another layout. Padding becomes zeros. */
typedef struct ng_convert_nvfp4_scales_args {
  size_t size;
  ng_tensor scale;
  ng_tensor out;
  int32_t batch;
  int32_t rows;
  int32_t columns; /* K/16. */
  int32_t layout;
  int32_t out_layout;
} ng_convert_nvfp4_scales_args;

NG_API ng_status ng_convert_nvfp4_scales(const ng_convert_nvfp4_scales_args* args,
                                         const ng_call* call);
NG_API ng_status ng_convert_nvfp4_scales_plan(const ng_convert_nvfp4_scales_args* args,
                                              const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_NVFP4_H_ */
