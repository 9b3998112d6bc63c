// From finished FP32 sums to output elements: the one place that has the order and the roundings of
// the steps. Kernels differ only in where they read the steps' terms, and in how they store.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.hpp"
#include "core/gemm_problem.hpp"

#ifdef __CUDA_ARCH__
#define NG_UNROLL _Pragma("unroll")
#else
#define NG_UNROLL
#endif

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

// A sum that the compiler cannot fuse with an earlier product.
NG_HOST_DEVICE float rounded_sum(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(a, b);
#else
  return a + b;
#endif
}

// `alpha_of` in two halves, with one register between them. Without a division the first does not
// wait for its load, so a kernel can run its loop meanwhile.
NG_HOST_DEVICE float begin_alpha(const Epilogue& epilogue, int64_t group) {
  const float factor = epilogue.device_alpha.or_one(group);
  if (!epilogue.divides()) return factor;
  return rounded_product(epilogue.alpha, factor) /
         rounded_product(epilogue.x_global.or_one(group), epilogue.w_global.or_one(group));
}

NG_HOST_DEVICE float end_alpha(const Epilogue& epilogue, float begun) {
  return epilogue.divides() ? begun : rounded_product(epilogue.alpha, begun);
}

// The factor of the "times alpha" step. On a GPU, call it only after the wait for the earlier grid.
NG_HOST_DEVICE float alpha_of(const Epilogue& epilogue, int64_t group) {
  return end_alpha(epilogue, begin_alpha(epilogue, group));
}

// A fragment says where a thread's sum i lies, in tokens and columns from its first. Its first
// token has every column, and its last sum the last. This one is a single sum, or four neighbouring
// columns of the first four tokens in every 16.
struct QuadFragment {
  NG_HOST_DEVICE static constexpr int token(int i) { return i / 16 * 16 + i / 4 % 4; }
  NG_HOST_DEVICE static constexpr int col(int i) { return i % 4; }
};

// The first step, for operands with a scale for each row. It stands apart from the others, because
// the Hopper loops take it before they add up a split K.
NG_HOST_DEVICE float scaled(float sum, float w_scale, float x_scale) {
  return rounded_product(rounded_product(sum, w_scale), x_scale);
}

// For `addend`, on a path that no epilogue with one takes.
struct NoAddend {};

// The other steps, short of the rounding to the output's type. `alpha` is that of `alpha_of`.
// `bias(col)` is called once for each column, in rising order, and `addend(token, col)` for each
// sum.
//
// Each step is its own pass over the registers under one uniform branch. A plain GEMM then skips
// them all, and a pass's loads are in flight together.
template <class Fragment, int kCount, class Bias, class Addend = NoAddend>
NG_HOST_DEVICE void apply_epilogue(const Epilogue& epilogue, float alpha, float (&sums)[kCount],
                                   Bias bias, [[maybe_unused]] Addend addend = {}) {
  // For one quad, a branch costs more than the products, and lengthens the portable stream loop.
  if (kCount == 4 || alpha != 1) {
    NG_UNROLL
    for (float& sum : sums) sum = rounded_product(sum, alpha);
  }
  if (epilogue.bias.present()) {
    float terms[Fragment::col(kCount - 1) + 1] = {};
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (Fragment::token(i) == 0) terms[Fragment::col(i)] = bias(Fragment::col(i));
      sums[i] = rounded_sum(sums[i], terms[Fragment::col(i)]);
    }
  }
  if constexpr (!std::is_same_v<Addend, NoAddend>) {
    if (epilogue.addend.present()) {
      NG_UNROLL
      for (int i = 0; i < kCount; ++i) {
        sums[i] = rounded_sum(sums[i], addend(Fragment::token(i), Fragment::col(i)));
      }
    }
  }
}

// Applies the steps of `Epilogue` to the sum of out[group, row, col], and stores it.
NG_HOST_DEVICE void finish_element(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t col, float alpha, float sum) {
  const Epilogue& epilogue = problem.epilogue;
  if (problem.w.format.scales_sum()) {
    sum = scaled(sum, *problem.w.scales.at<float>(group, col, 0),
                 *problem.x.scales.at<float>(group, row, 0));
  }
  float sums[] = {sum};
  apply_epilogue<QuadFragment>(
      epilogue, alpha, sums, [&](int /*col*/) { return load_float(epilogue.bias, group, 0, col); },
      [&](int /*token*/, int /*col*/) { return load_float(epilogue.addend, group, row, col); });
  store_float(epilogue.out, group, row, col, sums[0]);
}

NG_HOST_DEVICE void finish_element(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t col, float sum) {
  finish_element(problem, group, row, col, alpha_of(problem.epilogue, group), sum);
}

}  // namespace ng
