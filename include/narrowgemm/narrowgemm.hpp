// A C++17 wrapper of the C API: it fills in the structs' sizes, and throws where C returns a
// status.
//
//   ng_fp8_block_gemm_args args{};
//   args.x = narrowgemm::tensor(x, NG_FLOAT8_E4M3, device, {m, k});
//   ...
//   narrowgemm::run(args, call);
#ifndef NARROWGEMM_NARROWGEMM_HPP_
#define NARROWGEMM_NARROWGEMM_HPP_

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

#include "narrowgemm/narrowgemm.h"

namespace narrowgemm {

class Error : public std::runtime_error {
 public:
  Error(ng_status status, const char* message) : std::runtime_error(message), status_(status) {}

  ng_status status() const noexcept { return status_; }

 private:
  ng_status status_;
};

// Throws the error of a C function that has just returned `status`, if it failed.
inline void check(ng_status status) {
  if (status != NG_OK) throw Error(status, ng_last_error());
}

// A view of `data`, which is dense and row-major unless `strides` are given, in elements.
inline ng_tensor tensor(const void* data, ng_dtype dtype, int32_t device,
                        std::initializer_list<int64_t> shape,
                        std::initializer_list<int64_t> strides = {}) {
  if (shape.size() > NG_MAX_DIMS || (strides.size() != 0 && strides.size() != shape.size())) {
    throw Error(NG_INVALID_ARGUMENT,
                "shape should have at most 4 extents, and strides none or one for each");
  }
  ng_tensor view{
      const_cast<void*>(data), dtype, device, static_cast<int32_t>(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), view.shape);
  // Unsigned, so that an absurd shape reaches the library's checks without overflowing here.
  uint64_t stride = 1;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    view.strides[dim] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(view.shape[dim]);
  }
  std::copy(strides.begin(), strides.end(), view.strides);
  return view;
}

namespace detail {

template <class Struct>
Struct sized(Struct value = {}) {
  value.size = sizeof(Struct);
  return value;
}

template <auto kRun, auto kPlan>
struct Functions {
  static constexpr auto run = kRun;
  static constexpr auto plan = kPlan;
};

template <class Args>
struct Operation;
template <>
struct Operation<ng_matmul_args> : Functions<ng_matmul, ng_matmul_plan> {};
template <>
struct Operation<ng_linear_args> : Functions<ng_linear, ng_linear_plan> {};
template <>
struct Operation<ng_mlp_args> : Functions<ng_mlp, ng_mlp_plan> {};
template <>
struct Operation<ng_rms_norm_args> : Functions<ng_rms_norm, ng_rms_norm_plan> {};
template <>
struct Operation<ng_activate_args> : Functions<ng_activate, ng_activate_plan> {};
template <>
struct Operation<ng_moe_args> : Functions<ng_moe, ng_moe_plan> {};
template <>
struct Operation<ng_route_args> : Functions<ng_route, ng_route_plan> {};
template <>
struct Operation<ng_fp8_block_gemm_args> : Functions<ng_fp8_block_gemm, ng_fp8_block_gemm_plan> {};
template <>
struct Operation<ng_fp8_scaled_gemm_args> : Functions<ng_fp8_scaled_gemm, ng_fp8_scaled_gemm_plan> {
};
template <>
struct Operation<ng_gemm_args> : Functions<ng_gemm, ng_gemm_plan> {};
template <>
struct Operation<ng_fp8_grouped_gemm_args>
    : Functions<ng_fp8_grouped_gemm, ng_fp8_grouped_gemm_plan> {};
template <>
struct Operation<ng_fp8_experts_args> : Functions<ng_fp8_experts, ng_fp8_experts_plan> {};
template <>
struct Operation<ng_quantize_fp8_args> : Functions<ng_quantize_fp8, ng_quantize_fp8_plan> {};
template <>
struct Operation<ng_dequantize_fp8_args> : Functions<ng_dequantize_fp8, ng_dequantize_fp8_plan> {};
template <>
struct Operation<ng_nvfp4_gemm_args> : Functions<ng_nvfp4_gemm, ng_nvfp4_gemm_plan> {};
template <>
struct Operation<ng_quantize_nvfp4_args> : Functions<ng_quantize_nvfp4, ng_quantize_nvfp4_plan> {};
template <>
struct Operation<ng_dequantize_nvfp4_args>
    : Functions<ng_dequantize_nvfp4, ng_dequantize_nvfp4_plan> {};
template <>
struct Operation<ng_convert_nvfp4_scales_args>
    : Functions<ng_convert_nvfp4_scales, ng_convert_nvfp4_scales_plan> {};
template <>
struct Operation<ng_lora_shrink_args> : Functions<ng_lora_shrink, ng_lora_shrink_plan> {};
template <>
struct Operation<ng_lora_expand_args> : Functions<ng_lora_expand, ng_lora_expand_plan> {};
template <>
struct Operation<ng_lora_lookup_args> : Functions<ng_lora_lookup, ng_lora_lookup_plan> {};

}  // namespace detail

inline ng_device_info describe_device(int32_t device) {
  auto info = detail::sized<ng_device_info>();
  check(ng_describe_device(device, &info));
  return info;
}

inline ng_device_info describe_model(const char* model) {
  auto info = detail::sized<ng_device_info>();
  check(ng_describe_model(model, &info));
  return info;
}

// Runs the operation whose arguments these are.
template <class Args>
void run(const Args& args, const ng_call& call = {}) {
  const Args sized_args = detail::sized(args);
  const ng_call sized_call = detail::sized(call);
  check(detail::Operation<Args>::run(&sized_args, &sized_call));
}

// The kernel and scratch size that `run` would take, on `device` if one is given.
template <class Args>
ng_plan plan(const Args& args, const ng_call& call = {}, const ng_device_info* device = nullptr) {
  const Args sized_args = detail::sized(args);
  const ng_call sized_call = detail::sized(call);
  auto result = detail::sized<ng_plan>();
  result.device = device;
  check(detail::Operation<Args>::plan(&sized_args, &sized_call, &result));
  return result;
}

}  // namespace narrowgemm

#endif  // NARROWGEMM_NARROWGEMM_HPP_
