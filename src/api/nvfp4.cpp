#include "ops/nvfp4.hpp"

#include "api/boundary.hpp"
#include "core/settings.hpp"
#include "cuda/device.hpp"

ng_status ng_quantize_nvfp4(const ng_quantize_nvfp4_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::quantize_nvfp4, args, call);
}

ng_status ng_quantize_nvfp4_plan(const ng_quantize_nvfp4_args* args, const ng_call* call,
                                 ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::quantize_nvfp4, args, call, plan);
}

ng_status ng_dequantize_nvfp4(const ng_dequantize_nvfp4_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::dequantize_nvfp4, args, call);
}

ng_status ng_dequantize_nvfp4_plan(const ng_dequantize_nvfp4_args* args, const ng_call* call,
                                   ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::dequantize_nvfp4, args, call, plan);
}

ng_status ng_convert_nvfp4_scales(const ng_convert_nvfp4_scales_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::convert_nvfp4_scales, args, call);
}

ng_status ng_convert_nvfp4_scales_plan(const ng_convert_nvfp4_scales_args* args,
                                       const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::convert_nvfp4_scales, args, call, plan);
}

ng_status ng_set_nvfp4_checked(int32_t device, int32_t passed) {
  return ng::api::guarded([&]() -> ng::Status {
    if (device < 0)
      return ng::invalid_argument("device is %d; it should be a CUDA ordinal", device);
    NG_TRY(ng::cuda::set_nvfp4_checked(device, passed != 0));
    ng::start_plan_epoch();
    return {};
  });
}
