// The warp that fills the ring of scales. It uses cp.async, which takes any strides and any first
// token, as TMA would not.
//
// A block's first scales come back behind whatever the other loaders have asked for by then, so a
// tile's addresses are ready before the earlier grid ends, and the copies are unrolled.
#pragma once

#include <bit>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/common/loaders.cuh"

namespace ng::sm90 {

// How a warp copies up to `kCount` scales for each stage of a slot: a lane takes `kWidth` adjacent
// ones, and `kDeep` lanes share those between the stages.
template <Variant kVariant, int kCount, int kWidth, int kDeep>
struct ScaleCopy {
  using Slot = ScaleSlot<kVariant>;
  static constexpr int kAcross = 32 / kDeep * kWidth;

  __device__ static int first_index() { return lane_index() / kDeep * kWidth; }
  __device__ static int first_stage() { return lane_index() % kDeep; }

  // `source` is the lane's first scale.
  __device__ __forceinline__ static void start(uint32_t slot, const float* source,
                                               int64_t index_stride, int64_t stage_stride,
                                               int count, int stages) {
    slot += first_stage() * Slot::kStageBytes + 4 * first_index();
    count -= first_index();
    stages -= first_stage();
#pragma unroll(kCount / kAcross * (Slot::kStages / kDeep) <= 16 ? 16 : kDeep == 1 ? 1 : 4)
    for (int index = 0; index < kCount; index += kAcross, source += kAcross * index_stride) {
#pragma unroll
      for (int stage = 0; stage < Slot::kStages; stage += kDeep) {
        if (index >= count || stage >= stages) continue;
        const uint32_t target = slot + stage * Slot::kStageBytes + 4 * index;
        if constexpr (kWidth == 1) {
          ptx::cp_async_4(target, source + stage * stage_stride);
        } else {
          ptx::cp_async_16(target, source + stage * stage_stride, 4 * min(4, count - index));
        }
      }
    }
  }
};

// As many lanes between the stages as `items` leave over.
constexpr int spare_lanes(int items, int stages) {
  return std::clamp(32 / static_cast<int>(std::bit_ceil(static_cast<unsigned>(items))), 1, stages);
}

// One tile's scales.
template <Variant kVariant>
class TileScales {
 public:
  __device__ TileScales(const Params& params, const Tile& tile, int block)
      : problem_(params.problem), tile_(tile) {
    const Matrix& scales = problem_.x.scales;
    x_ = scales.at<float>(tile.tokens.group, tile.tokens.row, block * kXScales);
    if (kVariant.tokens > 16 && scales.row_stride == 1) {
      const bool aligned = (reinterpret_cast<uintptr_t>(x_) / 4 | scales.col_stride) % 4 == 0;
      order_ = aligned ? kVectors : kWords;
    }
    with_token_copy([&](auto copy) {
      x_ += scales.offset(0, copy.first_index(), copy.first_stage() * kXScales);
    });

    rows_ = ceil_div(min(params.schedule.tuning.rows, params.schedule.n - tile.col), kStep);
    w_ = run_scale(Rows::first_index(), (block + Rows::first_stage()) * kWStride);
    asm volatile("" : "+l"(x_), "+l"(w_));
  }

  // Starts the copies of the next `stages`, the first of which is `block` along K.
  __device__ __forceinline__ void start(uint32_t slot, int block, int stages) {
    if constexpr (kXScales > 1) {
      start_small(slot, block, stages);
    } else {
      start_large(slot, block, stages);
    }
    w_ += kStages * kWStride * problem_.w.scales.col_stride;
    x_ += kStages * kXScales * problem_.x.scales.col_stride;
  }

 private:
  // Where each part has scales of its own. Those past K are zeros.
  __device__ __forceinline__ void start_small(uint32_t slot, int block, int stages) {
    const Matrix& w_scale = problem_.w.scales;
    const Matrix& x_scale = problem_.x.scales;
    const int left = static_cast<int>(ceil_div(problem_.k, kSmallBlock)) - block * kXScales;
#pragma unroll 1
    for (int part = 0; part < kXScales; ++part) {
      const int within = min(stages, ceil_div(left - part, kXScales));
      const uint32_t tokens = slot + x_scale_offset<kVariant>(part);
      const uint32_t rows = slot + w_scale_offset<kVariant>(part, 0);
      if (part < kWStride) {
        Rows::start(rows, w_ + part * w_scale.col_stride, w_scale.row_stride,
                    kWStride * w_scale.col_stride, rows_, within);
      }
      with_token_copy([&](auto copy) {
        copy.start(tokens, x_ + part * x_scale.col_stride,
                   order_ == kAlongK ? x_scale.row_stride : 1, kXScales * x_scale.col_stride,
                   tile_.tokens.count, within);
      });
      if (within == stages) continue;
      clear(tokens + within * ScaleSlot<kVariant>::kStageBytes, tile_.tokens.count);
      if (part < kWStride) clear(rows + within * ScaleSlot<kVariant>::kStageBytes, rows_);
    }
  }

  __device__ __forceinline__ void clear(uint32_t first, int count) const {
#pragma unroll 1
    for (int i = lane_index(); i < count; i += 32) {
      ptx::cp_async_4(first + 4 * i, problem_.x.scales.data, 0);
    }
  }

  __device__ __forceinline__ void start_large(uint32_t slot, int block, int stages) {
    const Matrix& w_scale = problem_.w.scales;
    const Matrix& x_scale = problem_.x.scales;
#pragma unroll
    for (int part = 0; part < kVariant.recipe().parts; ++part) {
      // A last part that lies past K is all zeros, so any finite scale serves.
      const uint32_t first = slot + w_scale_offset<kVariant>(part, 0);
      const int within =
          part == 0 ? stages : min(stages, static_cast<int>(problem_.w_scale_cols()) - 1 - block);
      Rows::start(first, w_ + part * w_scale.col_stride, w_scale.row_stride, w_scale.col_stride,
                  rows_, within);
      if (within < stages) {
#pragma unroll 1
        for (int run = lane_index(); run < rows_; run += 32) {
          ptx::cp_async_4(first + within * ScaleSlot<kVariant>::kStageBytes + 4 * run,
                          run_scale(run, block + within));
        }
      }
    }
    with_token_copy([&](auto copy) {
      copy.start(slot, x_, order_ == kAlongK ? x_scale.row_stride : 1, x_scale.col_stride,
                 tile_.tokens.count, stages);
    });
  }

  // The columns of scales that a stage moves on by.
  static constexpr int kXScales = kVariant.recipe().x_scales();
  static constexpr int kWStride = kXScales > 1 ? kVariant.recipe().w_scales() : 1;
  static constexpr int kStep = kVariant.w_scale_step();
  static constexpr int kStages = ScaleSlot<kVariant>::kStages;
  static constexpr int kRuns = kVariant.rows / kStep;
  using Rows = ScaleCopy<kVariant, kRuns, 1, kStep == 1 ? kStages : spare_lanes(kRuns, kStages)>;
  static_assert(kStep == 1 || kRuns <= Rows::kAcross);

  enum Order { kAlongK, kWords, kVectors };

  __device__ const float* run_scale(int run, int block) const {
    const int row = tile_.col + run * kStep;
    constexpr int kBlockRows = kXScales > 1 ? kSmallBlock : kScaleBlock;
    return problem_.w.scales.at<float>(
        tile_.tokens.group, kStep == 1 ? row : (row + problem_.w.row_offset) / kBlockRows, block);
  }

  template <class Use>
  __device__ __forceinline__ void with_token_copy(Use&& use) const {
    constexpr int kTokens = kVariant.tokens;
    if (order_ == kVectors) {
      use(ScaleCopy<kVariant, kTokens, 4, spare_lanes(kTokens / 4, kStages)>{});
    } else if (order_ == kWords) {
      use(ScaleCopy<kVariant, kTokens, 1, 1>{});
    } else {
      use(ScaleCopy<kVariant, kTokens, 1, kStages>{});
    }
  }

  const GemmProblem& problem_;
  const Tile& tile_;
  const float* x_;
  const float* w_;
  int rows_;  // Runs of them that have a scale.
  Order order_ = kAlongK;
};

template <Variant kVariant>
__device__ __forceinline__ void load_scales(const Params& params, const Place& place) {
  using Slot = ScaleSlot<kVariant>;
  const int begin = kVariant.scales_stages() ? place.k_begin : 0;
  const int end = kVariant.scales_stages() ? place.k_end : 1;

  Slot slot;
  int unused = Slot::kSlots;
  const auto wait_read = [&] {
    if (unused > 0) {
      --unused;
    } else {
      ptx::bar_sync<kVariant.consumer_warps() + 1>(kScalesRead + slot.index);
    }
  };
  const auto prepare = [&] { await_barriers<kVariant>(params, 2); };
  walk_tiles(params, place, prepare, [&](const Tile& tile) {
    TileScales<kVariant> scales(params, tile, begin);
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int block = begin; block < end; block += Slot::kStages, slot.advance()) {
      wait_read();
      scales.start(shared_address(slot.offset(0)), block, min(Slot::kStages, end - block));
      ptx::cp_async_mbarrier_arrive_noinc(slot.barriers().full());
    }
  });
  // No barrier is left half complete.
#pragma unroll 1
  for (int i = 0; i < Slot::kSlots; ++i, slot.advance()) wait_read();
}

template <Variant kVariant>
__device__ __forceinline__ void run_loader(const Params& params, const Place& place, int loader) {
  if (loader == 0) {
    load_weights<kVariant>(params, place);
  } else if (loader == 1) {
    load_tokens<kVariant>(params, place);
  } else if constexpr (kVariant.scale_slots() > 0) {
    load_scales<kVariant>(params, place);
  } else {
    await_barriers<kVariant>(params, loader);
  }
}

}  // namespace ng::sm90
