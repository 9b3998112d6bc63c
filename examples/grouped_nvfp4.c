/* Quantises the weights of four experts to NVFP4, and multiplies each row of x by its own expert's
 * with ng_matmul. This runs on the CPU. For a GPU, give device pointers, the device's ordinal and
 * ng_call.stream. */
#include <math.h>
#include <narrowgemm/narrowgemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kExperts = 4, kM = 16, kN = 128, kK = 256, kBlock = 16 };

static float x[kM][kK], w[kExperts][kN][kK], out[kM][kN];
static uint16_t x_bf16[kM][kK];
static uint8_t codes[kExperts][kN][kK / 2], scales[kExperts][kN][kK / kBlock];
static int32_t offsets[kExperts] = {5, 5, 6, kM}; /* The second expert has no rows. */
static float global_scale = 2688 / 0.5f;          /* 448 * 6 over the largest weight. */

static void check(ng_status status) {
  if (status == NG_OK) return;
  fprintf(stderr, "%s\n", ng_last_error());
  exit(EXIT_FAILURE);
}

static ng_tensor vector(void* data, ng_dtype dtype, int64_t size) {
  return (ng_tensor){data, dtype, NG_CPU, 1, {size}, {1}};
}

static ng_tensor matrix(void* data, ng_dtype dtype, int64_t cols) {
  return (ng_tensor){data, dtype, NG_CPU, 2, {kM, cols}, {cols, 1}};
}

static ng_tensor stack(void* data, ng_dtype dtype, int64_t cols) {
  return (ng_tensor){data, dtype, NG_CPU, 3, {kExperts, kN, cols}, {kN * cols, cols, 1}};
}

/* A multiple of 1/256 from -0.5 to 0.5, which bfloat16 holds exactly. */
static float draw(void) { return (float)(rand() % 257 - 128) / 256; }

static uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

/* The norm of the difference from the unquantised product, over that product's norm. */
static double relative_error(void) {
  double difference = 0, norm = 0;
  for (int i = 0, expert = 0; i < kM; ++i) {
    while (i >= offsets[expert]) ++expert;
    for (int j = 0; j < kN; ++j) {
      double exact = 0;
      for (int k = 0; k < kK; ++k) exact += (double)x[i][k] * w[expert][j][k];
      difference += (out[i][j] - exact) * (out[i][j] - exact);
      norm += exact * exact;
    }
  }
  return sqrt(difference / norm);
}

int main(void) {
  for (int k = 0; k < kK; ++k) {
    for (int i = 0; i < kM; ++i) x_bf16[i][k] = to_bfloat16(x[i][k] = draw());
    for (int j = 0; j < kExperts * kN; ++j) w[j / kN][j % kN][k] = draw();
  }
  const ng_operand weights = {
      .format = NG_FORMAT_NVFP4,
      .codes = stack(codes, NG_UINT8, kK / 2),
      .scale = stack(scales, NG_UINT8, kK / kBlock),
      .scale_layout = NG_SCALES_128X4,
      .global_scale = vector(&global_scale, NG_FLOAT32, 1),
  };
  const ng_quantize_nvfp4_args quantize = {
      .size = sizeof quantize,
      .x = stack(w, NG_FLOAT32, kK),
      .global_scale = weights.global_scale,
      .codes = weights.codes,
      .scale = weights.scale,
      .layout = weights.scale_layout,
  };
  check(ng_quantize_nvfp4(&quantize, NULL));

  const ng_matmul_args args = {
      .size = sizeof args,
      .x = {.format = NG_FORMAT_16BIT, .codes = matrix(x_bf16, NG_BFLOAT16, kK)},
      .w = weights,
      .offsets = vector(offsets, NG_INT32, kExperts),
      .out = matrix(out, NG_FLOAT32, kN),
  };
  /* The workspace comes from the caller, and the plan says how much. */
  ng_plan plan = {.size = sizeof plan};
  check(ng_matmul_plan(&args, NULL, &plan));
  const ng_call call = {
      .size = sizeof call,
      .scratch = malloc(plan.scratch_bytes),
      .scratch_bytes = plan.scratch_bytes,
  };
  check(ng_matmul(&args, &call));
  free(call.scratch);

  const double error = relative_error();
  printf("narrowgemm %s ran %s, with an error of %.2f%%\n", ng_version(), plan.label, 100 * error);
  return error < 0.12 ? EXIT_SUCCESS : EXIT_FAILURE; /* Rounding to NVFP4 costs about 10%. */
}
