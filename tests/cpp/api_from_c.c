/* Compiled as C99, which shows that the header is C and that its functions link from C. */
#include <string.h>

#include "narrowgemm/narrowgemm.h"

static ng_tensor row(void* data, ng_dtype dtype, int64_t cols) {
  const ng_tensor tensor = {data, dtype, NG_CPU, 2, {1, cols}, {cols, 1}};
  return tensor;
}

/* The product of two rows of 128 ones, under the given scales. */
ng_status product_from_c(float x_scale, float w_scale, float* product) {
  uint8_t ones[128];
  ng_fp8_block_gemm_args args = {.size = sizeof(args)};
  memset(ones, 0x38, sizeof(ones));
  args.x = args.w = row(ones, NG_FLOAT8_E4M3, 128);
  args.x_scale = row(&x_scale, NG_FLOAT32, 1);
  args.w_scale = row(&w_scale, NG_FLOAT32, 1);
  args.out = row(product, NG_FLOAT32, 1);
  return ng_fp8_block_gemm(&args, NULL);
}
