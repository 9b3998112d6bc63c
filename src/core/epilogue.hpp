// From a finished FP32 sum to an output element, with the same roundings on every back end.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/gemm_problem.hpp"

namespace ng {

// A product that the compiler cannot fuse with a later addition.
NG_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

// The factor of the "times alpha" step. On a GPU, call it only after the wait for the earlier grid.
NG_HOST_DEVICE float alpha_of(const Epilogue& epilogue, int64_t group) {
  if (!epilogue.device_alpha.present()) return epilogue.alpha;
  return rounded_product(epilogue.alpha, *epilogue.device_alpha.at<float>(group, 0, 0));
}

// Applies the steps of `Epilogue` to the sum of out[group, row, col], and stores it.
NG_HOST_DEVICE void finish_element(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t col, float sum) {
  const Epilogue& epilogue = problem.epilogue;
  if (problem.scaling == Scaling::kRowColumn) {
    sum = rounded_product(sum, *problem.w_scale.at<float>(group, col, 0));
    sum = rounded_product(sum, *problem.x_scale.at<float>(group, row, 0));
  }
  sum = rounded_product(sum, alpha_of(epilogue, group));
  if (epilogue.bias.present()) sum += load_float(epilogue.bias, group, 0, col);
  if (epilogue.addend.present()) sum += load_float(epilogue.addend, group, row, col);
  store_float(epilogue.out, group, row, col, sum);
}

}  // namespace ng
