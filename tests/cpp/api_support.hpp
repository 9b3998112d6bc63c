// Calls of the block GEMM for the tests of the C API and the planner.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "narrowgemm/narrowgemm.hpp"

namespace ng::testing {

inline ng_tensor view(const void* data, ng_dtype dtype, std::initializer_list<int64_t> shape,
                      std::initializer_list<int64_t> strides = {}) {
  return narrowgemm::tensor(data, dtype, NG_CPU, shape, strides);
}

// Dense tensors without data, which is enough for planning.
inline ng_fp8_block_gemm_args gemm_args(int64_t m, int64_t n, int64_t k) {
  ng_fp8_block_gemm_args args{};
  args.size = sizeof(args);
  args.x = view(nullptr, NG_FLOAT8_E4M3, {m, k});
  args.x_scale = view(nullptr, NG_FLOAT32, {m, ceil_div(k, 128)});
  args.w = view(nullptr, NG_FLOAT8_E4M3, {n, k});
  args.w_scale = view(nullptr, NG_FLOAT32, {ceil_div(n, 128), ceil_div(k, 128)});
  args.out = view(nullptr, NG_FLOAT32, {m, n});
  return args;
}

// All codes are 1, and the scales 0.75 and 0.5, so that every element of the product is 3K/8.
struct OnesGemm {
  static constexpr float kUnwritten = -7;

  OnesGemm(int64_t m, int64_t n, int64_t k)
      : x(m * k, 0x38),
        w(n * k, 0x38),
        x_scale(m * ceil_div(k, 128), 0.75F),
        w_scale(n * ceil_div(k, 128), 0.5F),
        out(m * n, kUnwritten),
        args(gemm_args(m, n, k)) {
    args.x.data = x.data();
    args.w.data = w.data();
    args.x_scale.data = x_scale.data();
    args.w_scale.data = w_scale.data();
    args.out.data = out.data();
  }

  bool out_is(float value) const { return out == std::vector<float>(out.size(), value); }

  std::vector<uint8_t> x, w;
  std::vector<float> x_scale, w_scale, out;
  ng_fp8_block_gemm_args args;
};

inline ng_call forcing(const char* kernel) {
  ng_call call{};
  call.size = sizeof(call);
  call.kernel = kernel;
  return call;
}

inline ::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

inline ::testing::AssertionResult fails_with(ng_status status, const std::string& part,
                                             ng_status expected = NG_INVALID_ARGUMENT) {
  if (status == expected) return contains(ng_last_error(), part);
  return ::testing::AssertionFailure() << "status " << status << " in place of " << expected
                                       << "; last error: " << ng_last_error();
}

}  // namespace ng::testing
