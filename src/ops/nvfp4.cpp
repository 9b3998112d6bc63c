#include "ops/nvfp4.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/gemm_key.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/tensor_checks.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

constexpr Dtypes kCodes{NG_UINT8};
constexpr Dtypes kScales{NG_UINT8, NG_FLOAT8_E4M3};
constexpr Dtypes kOptionalFloat32{NG_ABSENT, NG_FLOAT32};

// A matrix or a batch of them, with `k` in elements.
struct Extents {
  bool batched = false;
  int64_t groups = 1;
  int64_t rows = 0;
  int64_t k = 0;

  int64_t blocks() const { return k / kNvfp4Block; }
};

struct Layout {
  const char* name;
  int32_t value;

  ScaleLayout get() const { return static_cast<ScaleLayout>(value); }
};

int64_t element_count(const ng_tensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
  return count;
}

bool is_contiguous(const ng_tensor& tensor) {
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; stride *= tensor.shape[dim--]) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != stride) return element_count(tensor) == 0;
  }
  return true;
}

Status check_any_rank(Argument argument, Dtypes dtypes) {
  return check_tensor(argument, dtypes, std::clamp<int>(argument.tensor.ndim, 0, NG_MAX_DIMS));
}

Status read_extents(Argument argument, Dtypes dtypes, Extents& extents) {
  const auto& [name, tensor] = argument;
  NG_TRY(check_tensor(argument, dtypes, std::clamp(tensor.ndim, 2, 3)));
  const int64_t* shape = tensor.shape + tensor.ndim - 2;
  const bool batched = tensor.ndim == 3;
  extents = {batched, batched ? tensor.shape[0] : 1, shape[0],
             tensor.dtype == NG_UINT8 ? 2 * shape[1] : shape[1]};
  if (extents.k % kNvfp4Block == 0 && extents.k <= kMaxExtent) return {};
  return invalid_argument("%s has K = %" PRId64
                          " elements in a row; it should be a multiple of 16, up to %" PRId64,
                          name, extents.k, kMaxExtent);
}

// `meaning` covers the batch too.
Status check_matrices(Argument argument, Dtypes dtypes, const Extents& extents, int64_t cols,
                      const char* meaning) {
  NG_TRY(check_tensor(argument, dtypes, extents.batched ? 3 : 2));
  return extents.batched ? check_shape(argument, {extents.groups, extents.rows, cols}, meaning)
                         : check_shape(argument, {extents.rows, cols}, meaning);
}

Status read_linear_scales(Argument argument, Extents extents, Matrix& scales) {
  const auto& [name, tensor] = argument;
  extents.batched = extents.groups != 1 || tensor.ndim == 3;
  NG_TRY(check_matrices(argument, kScales, extents, extents.blocks(),
                        "[rows, K/16] for each matrix, in the linear layout"));
  scales = as_matrix(tensor);
  scales.dtype = NG_UINT8;
  if (scales.col_stride == 1 || element_count(tensor) == 0) return {};
  return invalid_argument("%s has a last stride of %" PRId64 "; it should be 1", name,
                          scales.col_stride);
}

Status read_scales(Argument argument, Layout layout, const Extents& extents, Matrix& scales) {
  if (layout.value < NG_SCALES_128X4 || layout.value > NG_SCALES_LINEAR) {
    return invalid_argument("%s is %d; it should be an ng_scale_layout, from 0 to 2", layout.name,
                            layout.value);
  }
  if (layout.get() == ScaleLayout::kLinear) return read_linear_scales(argument, extents, scales);

  const auto& [name, tensor] = argument;
  NG_TRY(check_any_rank(argument, kScales));
  const int64_t rows = padded_scale_rows(layout.get(), extents.rows);
  const int64_t cols = padded_scale_cols(layout.get(), extents.blocks());
  int64_t bytes = 0;
  if (__builtin_mul_overflow(extents.groups, rows * cols, &bytes) ||
      element_count(tensor) != bytes) {
    return invalid_argument("%s has %" PRId64 " bytes; in the %dx4 layout it should have %" PRId64
                            " x %" PRId64 " x %" PRId64
                            ": the batch, the padded rows and the "
                            "padded K/16",
                            name, element_count(tensor), scale_tile_rows(layout.get()),
                            extents.groups, rows, cols);
  }
  if (!is_contiguous(tensor)) {
    return invalid_argument("%s is strided; in a tiled layout it should be contiguous", name);
  }
  scales = {tensor.data, NG_UINT8, extents.groups > 1 ? rows * cols : 0, cols, 1};
  return {};
}

Status read_global_scale(const ng_tensor& tensor, Dtypes dtypes, const Extents& extents,
                         Matrix& scales) {
  const Argument argument{"global_scale", tensor};
  NG_TRY(check_any_rank(argument, dtypes));
  if (!argument.present()) return {};
  scales = {tensor.data, NG_FLOAT32};
  if (element_count(tensor) == 1) return {};
  constexpr const char* kMeaning = "one for each row, unless there is only one";
  NG_TRY(extents.batched ? check_shape(argument, {extents.groups, extents.rows}, kMeaning)
                         : check_shape(argument, {extents.rows}, kMeaning));
  scales.group_stride = extents.batched ? tensor.strides[0] : 0;
  scales.row_stride = tensor.strides[tensor.ndim - 1];
  return {};
}

Status read_device_alpha(const ng_tensor& tensor, int64_t groups, Matrix& alpha) {
  const Argument argument{"alpha", tensor};
  NG_TRY(check_any_rank(argument, kOptionalFloat32));
  if (!argument.present()) return {};
  alpha = {tensor.data, NG_FLOAT32};
  if (element_count(tensor) == 1) return {};
  NG_TRY(check_shape(argument, {groups}, "one for each of the batch, unless there is only one"));
  alpha.group_stride = tensor.strides[0];
  return {};
}

Status read_operands(const ng_nvfp4_gemm_args& args, Extents& x, GemmProblem& problem) {
  Extents w;
  NG_TRY(read_extents({"x", args.x}, {NG_UINT8, NG_FLOAT16, NG_BFLOAT16}, x));
  NG_TRY(read_extents({"w", args.w}, kCodes, w));
  const Extents wanted{w.batched && x.batched, x.groups, w.rows, x.k};
  NG_TRY(check_matrices({"w", args.w}, kCodes, wanted, x.k / 2,
                        "[N, K/2] with the K of x, alone or after the batch of x"));
  if (x.groups * x.rows > kMaxExtent) {
    return invalid_argument("x has %" PRId64 " rows in all; it should have at most %" PRId64,
                            x.groups * x.rows, kMaxExtent);
  }
  problem.m = x.rows;
  problem.n = w.rows;
  problem.k = x.k;
  problem.x.codes = as_matrix(args.x);
  problem.w.codes = as_matrix(args.w);
  if (x.groups > 1) problem.grouping = {.layout = GroupLayout::kBatch, .groups = x.groups};

  const Layout x_layout{"x_scale_layout", args.x_scale_layout};
  const Layout w_layout{"w_scale_layout", args.w_scale_layout};
  if (args.x.dtype == NG_UINT8) {
    NG_TRY(read_scales({"x_scale", args.x_scale}, x_layout, x, problem.x.scales));
    problem.x.scale_layout = x_layout.get();
  } else if (args.x_scale.dtype != NG_ABSENT) {
    return invalid_argument("x_scale is given; with 16-bit x it should be absent");
  }
  NG_TRY(read_scales({"w_scale", args.w_scale}, w_layout, w, problem.w.scales));
  problem.w.scale_layout = w_layout.get();
  return {};
}

Status convert(const char* operation, Nvfp4Problem& problem, const Extents& extents, Layout layout,
               int device, const ng_call& call, ng_plan* report) {
  problem.groups = extents.groups;
  problem.rows = extents.rows;
  problem.blocks = extents.blocks();
  problem.layout = layout.get();
  if (problem.groups == 0 || problem.rows == 0 || problem.blocks == 0) {
    return dispatch_nothing(operation, device, call, report);
  }
  return dispatch(operation, problem, device, call, report);
}

}  // namespace

Status nvfp4_gemm(const ng_nvfp4_gemm_args& args, const ng_call& call, ng_plan* report) {
  GemmProblem problem;
  problem.x.format = problem.w.format = formats::kNvfp4;
  if (args.x.dtype != NG_UINT8)
    problem.x.format = args.x.dtype == NG_BFLOAT16 ? formats::kBf16 : formats::kF16;
  Extents x;
  NG_TRY(read_operands(args, x, problem));
  Epilogue& epilogue = problem.epilogue;
  NG_TRY(read_device_alpha(args.device_alpha, x.groups, epilogue.device_alpha));
  NG_TRY(check_tensor({"bias", args.bias}, kOptionalFloats, 1));
  NG_TRY(check_shape({"bias", args.bias}, {problem.n}, "[N]"));
  NG_TRY(check_matrices({"out", args.out}, kFloats, x, problem.n, "[M, N], after the batch of x"));
  NG_TRY(check_memory({{"out", args.out}},
                      {{"x", args.x},
                       {"x_scale", args.x_scale},
                       {"w", args.w},
                       {"w_scale", args.w_scale},
                       {"alpha", args.device_alpha},
                       {"bias", args.bias}},
                      report != nullptr));
  epilogue.out = as_matrix(args.out);
  epilogue.bias = as_matrix(args.bias);
  if (args.alpha != nullptr) epilogue.alpha = *args.alpha;

  if (element_count(args.out) == 0)
    return dispatch_nothing(kNvfp4Gemm, args.x.device, call, report);
  return dispatch(kNvfp4Gemm, problem, args.x.device, call, report);
}

Status quantize_nvfp4(const ng_quantize_nvfp4_args& args, const ng_call& call, ng_plan* report) {
  Nvfp4Problem problem{.task = Nvfp4Task::kQuantize};
  const Layout layout{"layout", args.layout};
  Extents extents;
  NG_TRY(
      read_extents({"x", args.x}, {NG_FLOAT32, NG_FLOAT16, NG_BFLOAT16, NG_FLOAT8_E4M3}, extents));
  NG_TRY(read_global_scale(args.global_scale, {NG_FLOAT32}, extents, problem.global_scale));
  NG_TRY(check_matrices({"codes", args.codes}, kCodes, extents, extents.k / 2,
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
  const Layout layout{"layout", args.layout};
  Extents extents;
  NG_TRY(read_extents({"codes", args.codes}, kCodes, extents));
  NG_TRY(read_scales({"scale", args.scale}, layout, extents, problem.scale));
  NG_TRY(read_global_scale(args.global_scale, kOptionalFloat32, extents, problem.global_scale));
  NG_TRY(check_matrices({"out", args.out}, kFloats, extents, extents.k,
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
  const Layout source{"layout", args.layout};
  const Layout target{"out_layout", args.out_layout};
  const Extents extents{true, args.batch, args.rows, int64_t{args.columns} * kNvfp4Block};
  NG_TRY(read_scales({"scale", args.scale}, source, extents, problem.source_scale));
  NG_TRY(read_scales({"out", args.out}, target, extents, problem.scale));
  NG_TRY(check_memory({{"out", args.out}}, {{"scale", args.scale}}, report != nullptr));
  problem.source_layout = source.get();
  return convert(kConvertNvfp4Scales, problem, extents, target, args.scale.device, call, report);
}

}  // namespace ng::ops
