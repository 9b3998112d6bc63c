#include "ops/quantize_fp8.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>

#include "core/quant_key.hpp"
#include "core/tensor_checks.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

constexpr Dtypes kCodes{NG_FLOAT8_E4M3};
constexpr Dtypes kScales{NG_FLOAT32};

using Extents = std::array<int64_t, 3>;  // Groups, rows and columns.

Extents extents_of(const ng_tensor& tensor) {
  Extents extents{1, 1, 1};
  std::copy_backward(tensor.shape, tensor.shape + tensor.ndim, extents.end());
  return extents;
}

// Compares with as many of the last extents as the tensor has dimensions.
Status check_extents(Argument argument, const Extents& extents, const char* meaning) {
  const auto [groups, rows, cols] = extents;
  if (argument.tensor.ndim == 1) return check_shape(argument, {cols}, meaning);
  if (argument.tensor.ndim == 2) return check_shape(argument, {rows, cols}, meaning);
  return check_shape(argument, {groups, rows, cols}, meaning);
}

Status read_granularity(int32_t granularity, int32_t block_size, QuantProblem& problem) {
  if (granularity < NG_PER_BLOCK || granularity > NG_PER_TENSOR) {
    return invalid_argument("granularity is %d; it should be an ng_granularity", granularity);
  }
  problem.granularity = static_cast<ng_granularity>(granularity);
  if (granularity == NG_PER_ROW || granularity == NG_PER_TENSOR) return {};
  const auto size = static_cast<uint32_t>(block_size);
  if (size < 16 || size > 256 || !std::has_single_bit(size)) {
    return invalid_argument("block_size is %d; it should be a power of two from 16 to 256",
                            block_size);
  }
  problem.block_shift = std::countr_zero(size);
  return {};
}

Status read_rule(const ng_quantize_fp8_args& args, QuantProblem& problem) {
  if (args.rule < NG_SCALE_AMAX || args.rule > NG_SCALE_GIVEN) {
    return invalid_argument("rule is %d; it should be an ng_scale_rule", args.rule);
  }
  problem.rule = static_cast<ng_scale_rule>(args.rule);
  problem.pow2_scales = args.pow2_scales != 0;
  if (problem.rule != NG_SCALE_GIVEN) return {};
  if (problem.granularity != NG_PER_TENSOR) {
    return invalid_argument("scale is given; granularity should then be per tensor");
  }
  if (problem.pow2_scales) {
    return invalid_argument(
        "pow2_scales is set; it should not be, as a given scale is not rounded");
  }
  return {};
}

// Checks the tensor that is converted and the one that receives the result, and takes their shape.
Status read_shape(Argument from, Dtypes from_types, Argument to, Dtypes to_types,
                  QuantProblem& problem) {
  const int ndim = from.tensor.ndim;
  const int fewest = problem.granularity == NG_PER_BLOCK ? 2 : 1;
  if (from.present() && (ndim < fewest || ndim > 3)) {
    return invalid_argument("%s has %d dimension%s; it should have from %d to 3", from.name, ndim,
                            ndim == 1 ? "" : "s", fewest);
  }
  NG_TRY(check_tensor(from, from_types, ndim));
  NG_TRY(check_tensor(to, to_types, ndim));
  const Extents extents = extents_of(from.tensor);
  problem.groups = extents[0];
  problem.rows = extents[1];
  problem.cols = extents[2];
  return check_extents(to, extents, "the shape of the input");
}

Status read_single_scale(const ng_tensor& scale, QuantProblem& problem) {
  NG_TRY(check_tensor({"scale", scale}, kScales, std::clamp<int>(scale.ndim, 0, NG_MAX_DIMS)));
  int64_t elements = 1;
  for (int dim = 0; dim < scale.ndim; ++dim) elements *= scale.shape[dim];
  if (elements != 1) {
    return invalid_argument("scale has %" PRId64 " elements; per tensor it should have 1",
                            elements);
  }
  problem.scale = {.data = scale.data, .dtype = NG_FLOAT32};
  return {};
}

Status read_scale(const ng_tensor& scale, int ndim, QuantProblem& problem) {
  if (problem.granularity == NG_PER_TENSOR) return read_single_scale(scale, problem);
  NG_TRY(check_tensor({"scale", scale}, kScales, ndim));
  problem.scale = as_matrix(scale);
  const char* meaning = "[..., ceil(K/block_size)]";
  if (problem.granularity == NG_PER_BLOCK) {
    meaning = "[..., ceil(M/block_size), ceil(K/block_size)]";
  } else if (problem.granularity == NG_PER_ROW) {
    meaning = "[..., 1]";
    problem.scale.col_stride = 0;
  }
  const QuantTiles tiles = scale_tiles(problem);
  return check_extents({"scale", scale}, {problem.groups, tiles.down, tiles.across}, meaning);
}

}  // namespace

void join_dense_rows(QuantProblem& problem) {
  const auto dense = [&](const Matrix& matrix) {
    return matrix.col_stride == 1 && (problem.rows == 1 || matrix.row_stride == problem.cols) &&
           (problem.groups == 1 || matrix.group_stride == problem.rows * problem.cols);
  };
  if (problem.granularity != NG_PER_TENSOR || !dense(problem.values) || !dense(problem.codes))
    return;
  problem.cols *= problem.groups * problem.rows;
  problem.groups = problem.rows = 1;
}

// An empty row or tensor still has a scale to write.
bool writes_nothing(const QuantProblem& problem) {
  if (problem.granularity != NG_PER_TENSOR) return scale_tiles(problem).count == 0;
  return problem.rule == NG_SCALE_GIVEN && problem.groups * problem.rows * problem.cols == 0;
}

Status quantize_fp8(const ng_quantize_fp8_args& args, const ng_call& call, ng_plan* report) {
  const Argument x{"x", args.x};
  const Argument codes{"codes", args.codes};
  const Argument scale{"scale", args.scale};
  QuantProblem problem;
  NG_TRY(read_granularity(args.granularity, args.block_size, problem));
  NG_TRY(read_rule(args, problem));
  NG_TRY(read_shape(x, kFloats, codes, kCodes, problem));
  NG_TRY(read_scale(args.scale, args.x.ndim, problem));
  const bool given = problem.rule == NG_SCALE_GIVEN;
  NG_TRY(given ? check_memory({codes}, {x, scale}, report != nullptr)
               : check_memory({codes, scale}, {x}, report != nullptr));
  problem.values = as_matrix(args.x);
  problem.codes = as_matrix(args.codes);

  if (writes_nothing(problem)) return dispatch_nothing(kQuantizeFp8, args.x.device, call, report);
  join_dense_rows(problem);
  return dispatch(kQuantizeFp8, problem, args.x.device, call, report);
}

Status dequantize_fp8(const ng_dequantize_fp8_args& args, const ng_call& call, ng_plan* report) {
  const Argument codes{"codes", args.codes};
  const Argument out{"out", args.out};
  QuantProblem problem;
  NG_TRY(read_granularity(args.granularity, args.block_size, problem));
  NG_TRY(read_shape(codes, kCodes, out, kFloats, problem));
  NG_TRY(read_scale(args.scale, args.codes.ndim, problem));
  NG_TRY(check_memory({out}, {codes, {"scale", args.scale}}, report != nullptr));
  problem.values = as_matrix(args.out);
  problem.codes = as_matrix(args.codes);

  if (problem.groups * problem.rows * problem.cols == 0) {
    return dispatch_nothing(kDequantizeFp8, args.codes.device, call, report);
  }
  join_dense_rows(problem);
  return dispatch(kDequantizeFp8, problem, args.codes.device, call, report);
}

}  // namespace ng::ops
