// The dense loop: the tile loop cut down to an ordinary FP8 layer, so that it starts and ends fast.
//
// In a model, a kernel finds the instruction caches full of other code, and each jump into a new
// part of its own waits for L2 or for memory. That costs the tile loop 1 to 5 us a launch on an
// H200. This one has no groups, split K or general output, and one short path from its first
// instruction to its last. The loaders' code comes first. Stages and their promotion are the tile
// loop's, and so are the bits.
//
// Consumers wait on a stage's `full` barrier and loaders on its `empty` one (loaders.cuh). Each
// consumer warp stores its own rows by TMA, and waits for no other.
#include "cuda/common/with_index.hpp"
#include "cuda/launch.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/dense/consumer.cuh"
#include "cuda/sm90/dense/plan.hpp"

namespace ng::sm90::dense {
namespace {

// ptxas puts the last branch of each `if` first.
template <size_t kIndex>
__global__ void __launch_bounds__(kDesigns[kIndex].threads(), 1)
    dense_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Design kDesign = kDesigns[kIndex];
  constexpr int kRegisters = kDesign.consumer_registers();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kHelperWarps) {
    initialise_barriers<kDesign>(params, warp - kHelperWarps);
    prefetch_weights<kDesign>(params);
    if constexpr (kRegisters > 0) ptx::setmaxnreg_inc<kRegisters>();
    Consumer<kDesign> consumer(params, warp - kHelperWarps);
    ptx::follow_earlier_grid(successor);
    for_each_tile<kDesign>(params, [&](Origin tile) { consumer.compute(tile); });
    if (ptx::elect_sync()) ptx::tma_wait_read();
  } else {
    run_helper<kDesign>(params, warp);
  }
}

Status encode_maps(const GemmProblem& problem, const Design& design, Params& params) {
  const auto encode = [&](int map, const Matrix& codes, int rows, int height) {
    const Extents extents{1, rows, problem.k};
    NG_TRY(encode_tensor_map(codes, extents, std::min(rows, height), kStageRowBytes,
                             params.maps[map]));
    if (rows < height || rows % height == 0) return Status{};
    return encode_tensor_map(codes, extents, rows % height, kStageRowBytes,
                             params.maps[kLastWeightMap + map]);
  };
  NG_TRY(encode(kWeightMap, problem.w.codes, params.n, design.rows));
  NG_TRY(encode(kTokenMap, problem.x.codes, params.m, design.tokens));
  if (design.scales_stages()) {
    NG_TRY(encode_tensor_map({problem.x.scales.data, NG_FLOAT32, 0, scale_pitch(problem), 1},
                             {1, params.k_blocks, problem.m}, 1, scale_box_width(params.m, design),
                             params.maps[kScaleMap], {.swizzle = 0}));
  }
  if (design.gated) return {};
  return encode_tensor_map(problem.epilogue.out, {1, problem.m, problem.n}, kWarpRows,
                           design.warp_box_cols(), params.maps[kOutputMap],
                           {.swizzle = design.swizzle()});
}

}  // namespace

Status make_params(const GemmProblem& problem, const Design& design, Cluster cluster,
                   const Launch& launch, Params& params) {
  const Options& options = launch.target.options;
  params.order =
      order_of(problem, design, cluster, resident_clusters(cluster.size(), 1, launch.target));
  params.k_blocks = static_cast<int>(ceil_div(problem.k, kStageRowBytes));
  params.m = static_cast<int>(problem.m);
  params.n = static_cast<int>(problem.n);
  params.early_weights = options.dependent_launch && options.constant_weights;
  params.evict_weights = evicts_weights(problem, design.tokens * cluster.m);
  const Epilogue& epilogue = problem.epilogue;
  params.plain_output =
      !epilogue.bias.present() && !epilogue.addend.present() && epilogue.alpha == 1;
  // In a model's order on an H200, more bytes or more tokens gain nothing.
  params.ahead_bytes =
      problem.m > kSlab ? 0 : static_cast<int>(std::min<int64_t>(problem.k, kAheadBytes));
  params.w = static_cast<const uint8_t*>(problem.w.codes.data);
  params.w_stride = problem.w.codes.row_stride;
  params.w_scales = problem.w.scales;
  params.x_scales = problem.x.scales;
  params.epilogue = epilogue;
  return encode_maps(problem, design, params);
}

Status launch_gemm(const GemmProblem& problem, size_t index, Cluster cluster,
                   const Launch& launch) {
  Params params{};
  NG_TRY(make_params(problem, kDesigns[index], cluster, launch, params));
  const cuda::Grid grid = grid_of(kDesigns[index], params.order);
  return cuda::with_index<kDesigns.size()>(index, [&](auto known) {
    return cuda::launch_kernel<dense_kernel<known>>(grid, launch, params);
  });
}

}  // namespace ng::sm90::dense
