// The ragged loop's loading warps: one for both operands, or two if they gather, and one for the
// scales.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/common/loaders.cuh"
#include "cuda/sm90/ragged/gather.cuh"
#include "cuda/sm90/ragged/queue.cuh"

namespace ng::sm90::ragged {

__device__ __forceinline__ BarrierPair stage_barriers(unsigned stage, uint32_t base) {
  return ring_barriers<kStagePairsAt, kStagePairs>(stage, base);
}

// Every consumer lane arrives on `empty`. A named barrier would do, but racecheck reports a race on
// one that the loader reaches after the consumers have passed others.
__device__ __forceinline__ BarrierPair slot_barriers(unsigned slot, uint32_t base) {
  return ring_barriers<kScalePairsAt, kSlots>(slot, base);
}

enum class Tokens : uint8_t {
  kOwn,
  kShared,    // The blocks of a cluster take turns to load a stage's for both.
  kGathered,  // Each gathering warp copies its share, and the first also does the rest.
};

// The loop must stay short: each of its instructions delays a consumer warp. `rank` is the block's,
// or the gathering warp's.
template <Tokens kTokens>
class OperandLoader {
 public:
  __device__ OperandLoader(const Params& params, int rank)
      : params_(params), rank_(rank), walk_(params.k_blocks) {}

  __device__ __forceinline__ void load(const Job& job) {
    const int k_blocks = params_.k_blocks;
    const int slabs = job.slabs();
    const int box = box_of(job.tokens.count);
    const bool has_weights = kTokens != Tokens::kShared || uniform(job.col < params_.n);
    const int rows = (kGathers ? 0 : box_rows(box, params_.m)) + (has_weights ? kVariant.rows : 0);
    if constexpr (kGathers) gatherer_.start_tile(params_.problem.gather, job.tokens, rank_);
    const Run run{.x_map = params_.x_maps[box],
                  .x_row = job.tokens.row,
                  .x_layer = layer_of(params_.problem.x.codes, job),
                  .w_row = job.col,
                  .w_layer = layer_of(params_.problem.w.codes, job),
                  .has_weights = has_weights,
                  .slabs = slabs,
                  .bytes = rows * kStageRowBytes};
    const int asking_block = max(1, k_blocks - kNotice);

    walk_.start_tile(slabs);
#pragma unroll 1
    for (int block = 0; block < k_blocks;) {
      int stop = block < asking_block ? asking_block : k_blocks;
      if (block < kSlotStages) stop = min(stop, kSlotStages);
#pragma unroll 1
      do {
        load_stage(run, block);
      } while (++block < stop);
      if (block == asking_block && leads()) ask_for_next_job(params_);
      if (block == kSlotStages) walk_.end_slot(slabs);
    }
    if (slabs == kMaxSlabs) {
      ++loans_;
      usable_units_ = kNarrowUnits;
    }
  }

  // The block must outlive its peer's last arrivals. These waits also bound its consumers'.
  __device__ __forceinline__ void finish() { await_releases(0); }

 private:
  // The stages that are still to be loaded when it asks for the next job.
  static constexpr int kNotice = 6;
  static constexpr bool kGathers = kTokens == Tokens::kGathered;

  __device__ bool leads() const { return !kGathers || rank_ == 0; }

  // What it loads at each stage of a tile.
  struct Run {
    const CUtensorMap& x_map;
    int x_row;
    int x_layer;
    int w_row;
    int w_layer;
    bool has_weights;
    int slabs;
    int bytes;
  };

  __device__ __forceinline__ void load_stage(const Run& run, int block) {
    const int units = run.slabs + kWeightUnits;
    const int first = walk_.take(units);
    // All but the last loan were back before the consumers could start on this tile.
    if (first + units > usable_units_) [[unlikely]] {
      ptx::mbarrier_wait(base_ + kReturnedBarrierAt, (loans_ - 1) % 2);
      usable_units_ = kRingUnits;
    }
    const bool taken = static_cast<unsigned>(lane_index() - first) < static_cast<unsigned>(units);
    const unsigned clear = __reduce_min_sync(~0U, taken ? age_ : kStagePairs - 1);
    age_ = taken ? 0 : age_ + 1;

    const uint32_t full = stage_barriers(stage_, base_).full();
    const uint32_t data = base_ + kUnitsAt + first * kUnitBytes;
    const int col = block * kStageRowBytes;
    await_releases(static_cast<int>(clear));
    ++stage_;
    if (leads() && ptx::elect_sync()) {
      if (run.has_weights) {
        ptx::tma_load(data + run.slabs * kUnitBytes, params_.w_map, {col, run.w_row, run.w_layer},
                      full, w_policy_);
      }
      const ptx::BoxCorner tokens{col, run.x_row, run.x_layer};
      if constexpr (kTokens == Tokens::kOwn) {
        ptx::tma_load(data, run.x_map, tokens, full, ptx::kDefaultPolicy);
      } else if (kTokens == Tokens::kShared && (block & 1) == rank_) {
        ptx::tma_load_multicast(data, run.x_map, tokens, full, ptx::kDefaultPolicy, 0b11);
      }
      ptx::mbarrier_arrive_expect_tx(full, run.bytes);
    }
    if constexpr (kGathers) gatherer_.copy(params_.problem.x.codes, col, rank_, data, full);
  }

  // Of all stages but the latest few. Each phase of an mbarrier must be waited for.
  __device__ __forceinline__ void await_releases(int in_flight) {
#pragma unroll 1
    while (static_cast<int>(stage_ - released_) > in_flight) {
      const BarrierPair pair = stage_barriers(released_++, base_);
      ptx::mbarrier_wait(pair.empty(), pair.parity);
    }
  }

  const Params& params_;
  const int rank_;
  const uint32_t base_ = kept_base();
  const uint64_t w_policy_ = ptx::createpolicy(params_.evict_weights);
  RingWalk walk_;
  unsigned stage_ = 0;
  unsigned released_ = 0;
  unsigned age_ = kStagePairs;  // The stages since the one that took this lane's unit.
  unsigned loans_ = 0;          // Of the ring's end, to an output.
  int usable_units_ = kRingUnits;
  Gatherer gatherer_;
};

template <Tokens kTokens>
__device__ __forceinline__ void load_operands(const Params& params, int rank) {
  OperandLoader<kTokens> loader(params, rank);
  for_each_job([&](const Job& job) { loader.load(job); });
  loader.finish();
}

// Token scales that TMA cannot take. A lane copies one stage's, for every fourth token.
__device__ __forceinline__ void copy_scales(const Matrix& scales, const Job& job, int block,
                                            uint32_t slot) {
  constexpr int kStep = 32 / kSlotStages;
  const int stage = lane_index() % kSlotStages;
  const int first = lane_index() / kSlotStages;
  const float* source = scales.at<float>(job.tokens.group, job.tokens.row + first, block + stage);
#pragma unroll 1
  for (int pair = 0; pair < 2; ++pair) {
    const int count = min(2 * kSlab, job.tokens.count - pair * 2 * kSlab);
    const uint32_t target = slot + token_scale_offset(stage, pair, scale_lead(job.tokens.row));
#pragma unroll 4
    for (int token = first; token < count; token += kStep, source += kStep * scales.row_stride) {
      ptx::cp_async_4(target + 4 * token, source);
    }
  }
}

// Starts the copies of the slot whose first stage is `block` along K. cp.async would do for all,
// but its many instructions cost the consumers 2%.
template <class Copy>
__device__ __forceinline__ void fill_slot(const Params& params, const Job& job, int block,
                                          uint32_t slot, uint32_t full, const Copy& copy) {
  const GemmProblem& problem = params.problem;
  const int k_blocks = params.k_blocks;
  const int boxes = params.boxed_scales ? ceil_div(job.slabs(), 2) : 0;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const int token = job.tokens.row - scale_lead(job.tokens.row) + box * 2 * kSlab;
      ptx::tma_load(slot + box * kScaleBoxBytes, params.x_scale_map,
                    {token, block, layer_of(problem.x.scales, job)}, full, ptx::kDefaultPolicy);
    }
    ptx::mbarrier_arrive_expect_tx(full, boxes * kScaleBoxBytes);
  }
  __syncwarp();
  if (!params.boxed_scales) copy(block + lane_index() % kSlotStages < k_blocks);
  if (lane_index() < min(kSlotStages, k_blocks - block) && job.col < params.n) {
    ptx::cp_async_4(
        slot + weight_scale_offset(lane_index()),
        problem.w.scales.at<float>(job.tokens.group, job.col / kScaleBlock, block + lane_index()));
  }
  __syncwarp();
  ptx::cp_async_mbarrier_arrive_noinc(full);
}

template <bool kGathers>
__device__ __forceinline__ void load_scales(const Params& params) {
  const Matrix& scales = params.problem.x.scales;
  unsigned slot = 0;
  for_each_job([&](const Job& job) {
    ScaleGatherer gatherer;
    if constexpr (kGathers) gatherer.start_tile(params.problem.gather, job.tokens);
#pragma unroll 1
    for (int block = 0; block < params.k_blocks; block += kSlotStages, ++slot) {
      const BarrierPair barriers = slot_barriers(slot, shared_address(0));
      barriers.wait_empty();
      const uint32_t target = shared_address(slot_offset(slot));
      fill_slot(params, job, block, target, barriers.full(), [&](bool has_stage) {
        if constexpr (kGathers) {
          gatherer.copy(scales, job.tokens, block, has_stage, target);
        } else if (has_stage) {
          copy_scales(scales, job, block, target);
        }
      });
    }
  });
}

}  // namespace ng::sm90::ragged
