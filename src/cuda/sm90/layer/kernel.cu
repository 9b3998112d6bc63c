// The layer loop: a whole FP8 layer for up to 16 tokens, whose time is that of reading its weights.
//
// A CTA keeps its share of x in shared memory, and makes the codes itself, after a norm or an
// activation, while the first weights are in flight (input.cuh). So the ring holds only weights
// (loaders.cuh), two blocks of K to a stage, and narrow tiles keep up without a split of K.
// As in the stream loop the weights are wgmma's 64-row operand, and the sums are promoted and K is
// split alike, so the bits are the same.
//
// The consumers (consumer.cuh) send each tile's sums to the inbox of the CTA that finishes the
// token. There the finishers (output.cuh) add the parts up, and apply the epilogue and any gate.
//
// An ordered split sends every block's sums, and so has the bits of none: see `Tuning`.
//
// An expert layer is two launches, with no list, gather or combining kernel: see `Role`.
//
// Every worker waits for the earlier grid before it waits on an mbarrier. The finishers' waits are
// bounded, and stand in for those of the loaders and consumers.
#include "core/fusion.hpp"
#include "cuda/sm90/layer/consumer.cuh"
#include "cuda/sm90/layer/input.cuh"
#include "cuda/sm90/layer/loaders.cuh"
#include "cuda/sm90/layer/output.cuh"
#include "cuda/sm90/layer/plan.hpp"
#include "cuda/sm90/layer/slots.cuh"

namespace ng::sm90::layer {
namespace {

struct Routing {
  Divisor top_k;
  ExpertsProblem experts;
};

struct NoRouting {};

template <Role kRole>
using RoutingOf = std::conditional_t<kRole == Role::kLinear, NoRouting, Routing>;

// A warp can initialise only one barrier at a time, so the workers share them out.
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  const int consumers = 32 * kConsumerWarps * params.groups;
  const uint32_t base = shared_address(0);
  if (ptx::elect_sync()) {
    const BarrierPair stage = RingPosition{.index = warp, .base = base}.barriers();
    ptx::mbarrier_init(stage.full(), 1 + 32);
    ptx::mbarrier_init(stage.empty(), consumers);
    const int other = kWorkerWarps - 1 - warp;
    const int emptiers = kFinisherWarps * (32 + params.tiling.split.value() - 1);
    const int arrivals = other == 0       ? kWorkerWarps
                         : other < 4      ? 32 * kWorkerWarps
                         : other % 2 == 0 ? consumers
                                          : emptiers;
    if (other < 8) ptx::mbarrier_init(base + 8 * other, arrivals);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
}
static_assert(kMostStages == kWorkerWarps && kTableBarriers == 8 * 2 && kInboxBarriers == 8 * 4);

template <size_t kIndex, size_t kKindIndex>
__global__ void __launch_bounds__(kThreads, 1)
    layer_kernel(const __grid_constant__ Params params,
                 const __grid_constant__ RoutingOf<kKinds[kKindIndex].role> routing,
                 const ptx::Successor successor) {
  constexpr int kTokens = kTileTokens[kIndex];
  constexpr Kind kKind = kKinds[kKindIndex];
  constexpr Role kRole = kKind.role;
  const int warp = uniform(threadIdx.x / 32);
  const bool is_worker = warp < kWorkerWarps;
  const bool has_peers = params.tiling.split.value() > 1;
  Divisor top_k;
  if constexpr (kRole != Role::kLinear) top_k = routing.top_k;
  if (warp == kWorkerWarps && ptx::elect_sync()) ptx::prefetch_tensormap(params.w_map);
  Work<kRole> work(params);
  if constexpr (kRole == Role::kLinear) prefetch_weights(params, work);
  Converter<kKind> converter(params, work, warp);

  // The first kernel of the layer has already waited for the routing.
  int64_t id = 0;
  if constexpr (kRole == Role::kDown) id = read_own_id(routing.experts, top_k);
  if (is_worker) initialise_barriers(params, warp);
  if (has_peers) ptx::cluster_arrive_relaxed();
  if constexpr (kRole == Role::kGateUp) {
    ptx::griddepcontrol_wait();
    id = read_own_id(routing.experts, top_k);
    if (is_worker) converter.request();
  }
  if constexpr (kRole == Role::kLinear) {
    __syncthreads();
  } else {
    sort_slots(params, routing.experts, top_k, id, work);
  }

  if (is_worker) {
    if constexpr (kRole != Role::kGateUp) {
      ptx::griddepcontrol_wait();
      converter.request();
    }
    if (has_peers) ptx::cluster_wait();
    converter.convert();
    if (const int group = warp >= kWorkerWarps - kConsumerWarps;
        group == 1 || warp < kConsumerWarps) {
      if (group < params.groups)
        Consumer<kTokens, kRole>(params, work, warp % kConsumerWarps).run(group);
      return;
    }
    const Finisher<kRole> finisher(params, work);
    work.for_each_tile(params.tiling, [&](const Tile& tile) {
      if constexpr (kRole == Role::kLinear) finisher.finish(tile);
      if constexpr (kRole == Role::kGateUp) finisher.finish_slots(tile, top_k);
      if constexpr (kRole == Role::kDown) finisher.combine(tile, routing.experts);
    });
  } else {
    if (warp > kWorkerWarps) {
      load_scales<kTokens>(params, work);
    } else {
      load_weights<kTokens>(params, work, successor);
    }
    if (has_peers) ptx::cluster_wait();
  }
}

Input input_of(const GemmProblem& problem, const Needs& needs) {
  const bool converts = needs.planes > 0;
  const PrologueProblem step = converts ? problem.fusion->input : PrologueProblem{};
  const Matrix& x = converts ? step.x : problem.x.codes;
  const Matrix& scales = converts ? step.scale : problem.x.scales;
  const auto cols = static_cast<int>(problem.k);
  Matrix second = step.norm.residual;
  if (converts && !step.is_norm()) {
    second = x;
    second.data = x.at<uint16_t>(0, 0, step.activation.interleaved ? portable::kChunk : cols);
  }
  return {.x = Rows(x),
          .second = Rows(second),
          .blocks = Divisor(needs.blocks),
          .rows = needs.x_rows,
          .cols = cols,
          .planes = needs.planes,
          .scaling = step.scaling,
          .pow2_scales = step.pow2_scales,
          .scales = Rows(scales),
          .scale_col_stride = problem.x.format.scales_sum() ? 0 : scales.col_stride,
          .norm_weight = step.norm.weight.data,
          .weight_bytes = needs.weight_bytes,
          .weight_offset = step.norm.weight_offset,
          .inverse_cols = 1 / static_cast<float>(cols),
          .eps = step.norm.eps,
          .sum = Rows(step.norm.sum),
          .activation = step.activation};
}

constexpr int kLeadBytes = 64 << 10;

// A small x arrives before the memory system is full of weights.
int first_stages(const Needs& needs, const Layout& layout) {
  constexpr int kFirstBytes = 96 << 10;
  const bool is_small = needs.x_rows * needs.blocks <= kWorkerWarps * kWarpUnits;
  return std::min(layout.free_stages,
                  is_small ? kMostStages : ceil_div(kFirstBytes, layout.stage_bytes));
}

// An expert layer's second grid has to sort before it can load.
Preview preview_of(const Upcoming& upcoming, Role role) {
  constexpr int kEarlyBytes = 16 << 20;
  const int64_t pieces = std::min<int64_t>(upcoming.bytes / kPieceBytes, INT32_MAX / kMostSlots);
  const int covered = role == Role::kLinear ? kEarlyBytes / kPieceBytes : 0;
  if (pieces <= covered) return {};
  return {static_cast<const char*>(upcoming.data), upcoming.group_stride,
          Divisor(static_cast<int>(pieces)), covered};
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, const Tuning& tuning, const Launch& launch) {
  const Options& options = launch.target.options;
  const auto [needs, tiling, layout] = arrange(problem, tuning, launch.target);
  Params params{.tiling = tiling,
                .n = static_cast<int>(problem.n),
                .w = Rows(problem.w.codes),
                .row_offset = problem.w.row_offset,
                .early_weights = options.dependent_launch && options.constant_weights,
                .by_block = !problem.w.format.scales_sum(),
                .layered = problem.w.codes.group_stride != 0,
                .groups = needs.inboxes > 1 || needs.role == Role::kDown ? 2 : 1,
                .first_stages = first_stages(needs, layout),
                .lead = kStageBlocks * std::max(1, kLeadBytes / layout.stage_bytes),
                .layout = layout,
                .input = input_of(problem, needs),
                .w_scales = problem.w.scales,
                .out_cols = static_cast<int>(problem.out_cols()),
                .has_gate = problem.gating.has_gate(),
                .gated_dtype = problem.gating.dtype,
                .gate = problem.gating.activation,
                .epilogue = problem.epilogue,
                .preview = preview_of(launch.upcoming, needs.role)};
  NG_TRY(encode_tensor_map(problem.w.codes, {problem.grouping.groups, problem.n, problem.k},
                           tiling.box_rows, kStageRowBytes, params.w_map));
  const cuda::Grid grid{int64_t{tiling.clusters} * tuning.split, kThreads, layout.total,
                        tuning.split};
  const auto kind =
      static_cast<size_t>(std::ranges::find(kKinds, kind_of(problem)) - kKinds.begin());
  return cuda::with_index<kTileTokens.size()>(tile_index(problem), [&](auto tile) {
    return cuda::with_index<kKinds.size()>(kind, [&](auto known) {
      constexpr auto kKernel = layer_kernel<decltype(tile)::value, known>;
      if constexpr (kKinds[known].role == Role::kLinear) {
        return cuda::launch_kernel<kKernel>(grid, launch, params, NoRouting{});
      } else {
        const ExpertsProblem& experts = *problem.fusion->experts;
        return cuda::launch_kernel<kKernel>(grid, launch, params,
                                            Routing{Divisor(experts.top_k), experts});
      }
    });
  });
}

}  // namespace ng::sm90::layer
