#include "ops/nvfp4.hpp"

#include <algorithm>

#include "core/nvfp4_problem.hpp"
#include "ops/dispatch.hpp"
#include "ops/operands.hpp"

namespace ng::ops {
namespace {

constexpr Dtypes kCodes{NG_UINT8};
constexpr Dtypes kOptionalFloat32{NG_ABSENT, NG_FLOAT32};

Status read_matrices(Argument argument, Dtypes dtypes, int per_element, Extents& extents) {
  NG_TRY(check_tensor(argument, dtypes, std::clamp(argument.tensor.ndim, 2, 3)));
  return read_extents(argument, per_element, kNvfp4Block, extents);
}

// `meaning` covers the batch too.
Status check_output(Argument argument, Dtypes dtypes, const Extents& extents, int64_t cols,
                    const char* meaning) {
  NG_TRY(check_tensor(argument, dtypes, extents.stacked ? 3 : 2));
  return check_matrices(argument, extents, cols, meaning);
}

Status read_scales(Argument argument, NamedLayout layout, const Extents& extents, Matrix& scales) {
  return read_byte_scales(argument, layout, extents, kNvfp4Block, scales);
}

Status read_global_scale(const ng_tensor& tensor, Dtypes dtypes, const Extents& extents,
                         Matrix& scales) {
  const Argument argument{"global_scale", tensor};
  NG_TRY(check_any_rank(argument, dtypes));
  if (!argument.present()) return {};
  scales = {tensor.data, NG_FLOAT32};
  if (element_count(tensor) == 1) return {};
  constexpr const char* kMeaning = "one for each row, unless there is only one";
  NG_TRY(extents.stacked ? check_shape(argument, {extents.groups, extents.rows}, kMeaning)
                         : check_shape(argument, {extents.rows}, kMeaning));
  scales.group_stride = extents.stacked ? tensor.strides[0] : 0;
  scales.row_stride = tensor.strides[tensor.ndim - 1];
  return {};
}

Status convert(const char* operation, Nvfp4Problem& problem, const Extents& extents,
               NamedLayout layout, int device, const ng_call& call, ng_plan* report) {
  problem.groups = extents.groups;
  problem.rows = extents.rows;
  problem.blocks = extents.k / kNvfp4Block;
  problem.layout = layout.get();
  if (problem.groups == 0 || problem.rows == 0 || problem.blocks == 0) {
    return dispatch_nothing(operation, device, call, report);
  }
  return dispatch(operation, problem, device, call, report);
}

}  // namespace

Status quantize_nvfp4(const ng_quantize_nvfp4_args& args, const ng_call& call, ng_plan* report) {
  Nvfp4Problem problem{.task = Nvfp4Task::kQuantize};
  const NamedLayout layout{"layout", args.layout};
  Extents extents;
  NG_TRY(read_matrices({"x", args.x}, {NG_FLOAT32, NG_FLOAT16, NG_BFLOAT16, NG_FLOAT8_E4M3}, 1,
                       extents));
  NG_TRY(read_global_scale(args.global_scale, {NG_FLOAT32}, extents, problem.global_scale));
  NG_TRY(check_output({"codes", args.codes}, kCodes, extents, extents.k / 2,
                      "the shape of x with K/2 for K"));
  NG_TRY(read_scales({"scale", args.scale}, layout, extents, problem.scale));
  NG_TRY(check_memory({{"codes", args.codes}, {"scale", args.scale}},
                      {{"x", args.x}, {"global_scale", args.global_scale}}, report != nullptr));
  problem.values = as_matrix(args.x);
  problem.codes = as_matrix(args.codes);
  return convert(kQuantizeNvfp4, problem, extents, layout, args.x.device, call, report);
}

Status dequantize_nvfp4(const ng_dequantize_nvfp4_args& args, const ng_call& call,
                        ng_plan* report) {
  Nvfp4Problem problem{.task = Nvfp4Task::kDequantize};
  const NamedLayout layout{"layout", args.layout};
  Extents extents;
  NG_TRY(read_matrices({"codes", args.codes}, kCodes, 2, extents));
  NG_TRY(read_scales({"scale", args.scale}, layout, extents, problem.scale));
  NG_TRY(read_global_scale(args.global_scale, kOptionalFloat32, extents, problem.global_scale));
  NG_TRY(check_output({"out", args.out}, kFloats, extents, extents.k,
                      "the shape of codes with K for K/2"));
  NG_TRY(check_memory(
      {{"out", args.out}},
      {{"codes", args.codes}, {"scale", args.scale}, {"global_scale", args.global_scale}},
      report != nullptr));
  problem.values = as_matrix(args.out);
  problem.codes = as_matrix(args.codes);
  return convert(kDequantizeNvfp4, problem, extents, layout, args.codes.device, call, report);
}

Status convert_nvfp4_scales(const ng_convert_nvfp4_scales_args& args, const ng_call& call,
                            ng_plan* report) {
  if (std::min({args.batch, args.rows, args.columns}) < 0) {
    return invalid_argument("batch, rows and columns are %d, %d and %d; none should be negative",
                            args.batch, args.rows, args.columns);
  }
  Nvfp4Problem problem{.task = Nvfp4Task::kConvertScales};
  const NamedLayout source{"layout", args.layout};
  const NamedLayout target{"out_layout", args.out_layout};
  const Extents extents{true, args.batch, args.rows, int64_t{args.columns} * kNvfp4Block};
  NG_TRY(read_scales({"scale", args.scale}, source, extents, problem.source_scale));
  NG_TRY(read_scales({"out", args.out}, target, extents, problem.scale));
  NG_TRY(check_memory({{"out", args.out}}, {{"scale", args.scale}}, report != nullptr));
  problem.source_layout = source.get();
  return convert(kConvertNvfp4Scales, problem, extents, target, args.scale.device, call, report);
}

}  // namespace ng::ops
