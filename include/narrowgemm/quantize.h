/* The FP8 quantisers. */
#ifndef NARROWGEMM_QUANTIZE_H_
#define NARROWGEMM_QUANTIZE_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- FP8 quantisers -------------------------------------------------------------------------- */

/* The elements of a [G, M, K] tensor that share a scale, and the shape of the scales, with b for
 * `block_size`. G is optional, and so is M except per block; the scales then lack them too. */
typedef enum ng_granularity {
  NG_PER_BLOCK = 0, /* b rows by b columns: [G, ceil(M/b), ceil(K/b)]. */
  NG_PER_GROUP = 1, /* b columns of a row: [G, M, ceil(K/b)]. */
  NG_PER_ROW = 2,   /* [G, M, 1]. */
  NG_PER_TENSOR = 3 /* One element, in any shape. */
} ng_granularity;

/* Where a scale comes from. amax is the largest magnitude among its elements, or NaN if one is. */
typedef enum ng_scale_rule {
  /* scale = amax / 448, or 1 if that is 0; code = x / scale. */
  NG_SCALE_AMAX = 0,
  /* DeepGEMM's: scale = max(amax, 1e-4) * (1 / 448); code = x * (1 / scale). */
  NG_SCALE_FLOORED_AMAX = 1,
  /* `scale` is an input; code = x / scale. Per tensor only. */
  NG_SCALE_GIVEN = 2
} ng_scale_rule;

/* Finds codes and scales such that x is about code * scale. Each step is rounded to FP32; a code is
 * then rounded to nearest even and saturates at +-448. Every device gives the same bits. */
typedef struct ng_quantize_fp8_args {
  size_t size;
  ng_tensor x;         /* FLOAT32, FLOAT16 or BFLOAT16. */
  ng_tensor codes;     /* Out: FLOAT8_E4M3, of the shape of `x`. */
  ng_tensor scale;     /* Out, unless given: FLOAT32. */
  int32_t granularity; /* An ng_granularity. */
  int32_t block_size;  /* Per block or group: a power of two from 16 to 256. */
  int32_t rule;        /* An ng_scale_rule. */
  /* Raises each computed scale to a power of two from 2^-126 to 2^127; NaN becomes the largest. */
  int32_t pow2_scales;
} ng_quantize_fp8_args;

NG_API ng_status ng_quantize_fp8(const ng_quantize_fp8_args* args, const ng_call* call);
NG_API ng_status ng_quantize_fp8_plan(const ng_quantize_fp8_args* args, const ng_call* call,
                                      ng_plan* plan);

/* out = code * scale, as an FP32 product that is then rounded to the type of `out`. */
typedef struct ng_dequantize_fp8_args {
  size_t size;
  ng_tensor codes;     /* FLOAT8_E4M3. */
  ng_tensor scale;     /* FLOAT32. */
  ng_tensor out;       /* FLOAT32, FLOAT16 or BFLOAT16, of the shape of `codes`. */
  int32_t granularity; /* An ng_granularity. */
  int32_t block_size;  /* Per block or group: a power of two from 16 to 256. */
} ng_dequantize_fp8_args;

NG_API ng_status ng_dequantize_fp8(const ng_dequantize_fp8_args* args, const ng_call* call);
NG_API ng_status ng_dequantize_fp8_plan(const ng_dequantize_fp8_args* args, const ng_call* call,
                                        ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_QUANTIZE_H_ */
