/* Quantises two matrices to block-scaled FP8 and multiplies them, through the C API. This runs on
 * the CPU. For a GPU, give device pointers, the device's ordinal and ng_call.stream. */
#include <math.h>
#include <narrowgemm/narrowgemm.h>
#include <stdio.h>
#include <stdlib.h>

enum { kM = 16, kN = 256, kK = 512, kBlock = 128 };

static float x[kM][kK], w[kN][kK], out[kM][kN];
static uint8_t x_codes[kM][kK], w_codes[kN][kK];
static float x_scale[kM][kK / kBlock], w_scale[kN / kBlock][kK / kBlock];

static void check(ng_status status) {
  if (status == NG_OK) return;
  fprintf(stderr, "%s\n", ng_last_error());
  exit(EXIT_FAILURE);
}

static ng_tensor matrix(void* data, ng_dtype dtype, int64_t rows, int64_t cols) {
  return (ng_tensor){data, dtype, NG_CPU, 2, {rows, cols}, {cols, 1}};
}

static void quantize(void* values, ng_granularity granularity, ng_tensor codes, ng_tensor scale) {
  const ng_quantize_fp8_args args = {
      .size = sizeof args,
      .x = matrix(values, NG_FLOAT32, codes.shape[0], codes.shape[1]),
      .codes = codes,
      .scale = scale,
      .granularity = granularity,
      .block_size = kBlock,
  };
  check(ng_quantize_fp8(&args, NULL));
}

/* The norm of the difference from the unquantised product, over that product's norm. */
static double relative_error(void) {
  double difference = 0, norm = 0;
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN; ++j) {
      double exact = 0;
      for (int k = 0; k < kK; ++k) exact += (double)x[i][k] * w[j][k];
      difference += (out[i][j] - exact) * (out[i][j] - exact);
      norm += exact * exact;
    }
  }
  return sqrt(difference / norm);
}

int main(void) {
  for (int k = 0; k < kK; ++k) {
    for (int i = 0; i < kM; ++i) x[i][k] = (float)rand() / (float)RAND_MAX - 0.5f;
    for (int j = 0; j < kN; ++j) w[j][k] = (float)rand() / (float)RAND_MAX - 0.5f;
  }
  const ng_fp8_block_gemm_args args = {
      .size = sizeof args,
      .x = matrix(x_codes, NG_FLOAT8_E4M3, kM, kK),
      .x_scale = matrix(x_scale, NG_FLOAT32, kM, kK / kBlock),
      .w = matrix(w_codes, NG_FLOAT8_E4M3, kN, kK),
      .w_scale = matrix(w_scale, NG_FLOAT32, kN / kBlock, kK / kBlock),
      .out = matrix(out, NG_FLOAT32, kM, kN),
  };
  quantize(x, NG_PER_GROUP, args.x, args.x_scale);
  quantize(w, NG_PER_BLOCK, args.w, args.w_scale);

  /* Scratch comes from the caller, and the plan says how much. */
  ng_plan plan = {.size = sizeof plan};
  check(ng_fp8_block_gemm_plan(&args, NULL, &plan));
  const ng_call call = {
      .size = sizeof call,
      .scratch = malloc(plan.scratch_bytes),
      .scratch_bytes = plan.scratch_bytes,
  };
  check(ng_fp8_block_gemm(&args, &call));
  free(call.scratch);

  const double error = relative_error();
  printf("narrowgemm %s ran %s, with an error of %.2f%%\n", ng_version(), plan.label, 100 * error);
  return error < 0.05 ? EXIT_SUCCESS : EXIT_FAILURE; /* Rounding to FP8 costs under 4%. */
}
