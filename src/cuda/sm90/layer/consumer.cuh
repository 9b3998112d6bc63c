// The warpgroups that multiply, and send their sums to the inboxes.
//
// A short job takes longer to start and to end than its weights take to arrive, so two groups take
// the jobs in turn. Each waits for every stage and releases it, and so never mistakes its phase.
#pragma once

#include "core/epilogue.hpp"
#include "cuda/sm90/layer/params.cuh"

namespace ng::sm90::layer {

template <int kTokens, Role kRole>
class Consumer {
 public:
  __device__ Consumer(const Params& params, const Work<kRole>& work, int warp)
      : params_(params),
        layout_(params.layout),
        work_(work),
        warp_(warp),
        stage_{.base = kept_base()} {}

  __device__ __forceinline__ void run(int group) {
    const bool has_peers = params_.tiling.split.value() > 1;
    const int warp_bytes = 4 * kWarpRows + (is_ordered() ? 4 : 0);
    const int bytes = has_peers ? work_.incoming * params_.tiling.live_warps() * warp_bytes : 0;
    if constexpr (kRole != Role::kDown) find_targets(work_.x);
    ptx::mbarrier_wait_watched(stage_.base + kConvertedBarrier, 0);
    int ahead = group;  // Jobs before this group's next.
    work_.for_each_tile(params_.tiling, [&](const Tile& tile) {
      const BarrierPair inbox = tile.inbox_barriers(stage_.base);
      ptx::mbarrier_wait_watched(inbox.empty(), inbox.parity ^ 1);
      if (has_peers) ptx::mbarrier_arrive_expect_tx(inbox.full(), threadIdx.x == 0 ? bytes : 0);
      work_.template for_each_job<kTokens>(tile, [&](const Job& job) {
        if (--ahead >= 0) return skip();
        ahead = params_.groups - 1;
        if constexpr (kRole == Role::kDown) find_targets(job.x);
        multiply(tile, job);
        if (!is_ordered()) send(tile, has_peers);
      });
      if (!has_peers) ptx::mbarrier_arrive(inbox.full());
    });
  }

 private:
  static constexpr int kSums = kTokens / 2;
  static constexpr int kOwn = kSums / 2;  // A thread's tokens, of which it has two rows.

  __device__ bool is_ordered() const { return kRole != Role::kDown && params_.tiling.ordered; }
  __device__ static int token_of(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }
  __device__ static constexpr int sum_of(int token, int row) {
    return token / 2 * 4 + row * 2 + token % 2;
  }

  // The codes are not swizzled, so a group of eight tokens may start at any row, and the rows may
  // be fewer than eight. The next group is 128 bytes on, and the next 16 of K `pitch` rows.
  __device__ static uint64_t codes_descriptor(uint32_t low) { return uint64_t{8} << 32 | low; }

  __device__ __forceinline__ void skip() {
#pragma unroll 1
    for (int left = work_.blocks.count; left > 0; left -= kStageBlocks) {
      stage_.barriers().wait_full_watched();
      ptx::mbarrier_arrive(stage_.barriers().empty());
      stage_.advance(layout_.stages);
    }
  }

  __device__ __forceinline__ void multiply(const Tile& tile, const Job& job) {
#pragma unroll
    for (float& sum : total_) sum = 0;
    const int first = job.x.begin;
    uint32_t codes =
        descriptor_address(stage_.base + layout_.codes) + first + (layout_.pitch << 16);
    const uint32_t first_scales =
        stage_.base + layout_.x_scales + 4 * (first + token_of(0)) * layout_.scale_pitch;
    uint32_t x_scales = first_scales;
    int left = work_.blocks.count;
#pragma unroll 1
    do {
      const BarrierPair barriers = stage_.barriers();
      const uint32_t weights =
          descriptor_address(stage_.base + layout_.ring + stage_.index * layout_.stage_bytes);
      const uint32_t w_scales = stage_.base + stage_scales(kRole) + stage_.index * kStageScaleBytes;
      barriers.wait_full_watched();
      float partial[kStageBlocks][kSums];
      start(partial, weights, codes);
      if (is_ordered()) [[unlikely]] {
        send_blocks(tile, partial, w_scales, params_.by_block ? x_scales : first_scales, left);
      } else if (params_.by_block) {
        promote_blocks(partial, w_scales, x_scales, left);
      } else {
        promote_rows(partial, w_scales, first_scales, left);
      }
      ptx::mbarrier_arrive(barriers.empty());
      stage_.advance(layout_.stages);
      codes += kStageBlocks * 8 * layout_.pitch;
      x_scales += 4 * kStageBlocks;
      left -= kStageBlocks;
    } while (left > 0);
  }

  // Neighbouring wgmmas have different sums, so none waits for the one before.
  __device__ __forceinline__ void start(float (&partial)[kStageBlocks][kSums], uint32_t weights,
                                        uint32_t codes) const {
    const int block_units = params_.tiling.rows * (kStageRowBytes / kDescriptorUnit);
#pragma unroll
    for (auto& sums : partial) ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < kStageBlocks; ++i) {
        ptx::wgmma<NG_FLOAT8_E4M3>(
            partial[i], matrix_descriptor(weights + i * block_units + 2 * step),
            codes_descriptor(codes + (8 * i + 2 * step) * layout_.pitch), step > 0);
      }
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ static void await(float (&partial)[kStageBlocks][kSums]) {
    ptx::wgmma_wait_group<0>();
#pragma unroll
    for (auto& sums : partial) ptx::pin(sums);
  }

  __device__ uint32_t token_scales(uint32_t first, int token) const {
    return first + 4 * (token / 2 * 8 + token % 2) * layout_.scale_pitch;
  }

  // A stage past the end of K holds stale blocks, which are left out.
  __device__ __forceinline__ void promote_blocks(float (&partial)[kStageBlocks][kSums],
                                                 uint32_t w_scales, uint32_t x_scales, int left) {
    uint32_t w[2][kStageBlocks];
    uint32_t x[kOwn][kStageBlocks];
#pragma unroll
    for (int row = 0; row < 2; ++row) ptx::ld_shared(w[row], w_scales + 16 * (2 * warp_ + row));
#pragma unroll
    for (int token = 0; token < 2; ++token) ptx::ld_shared(x[token], token_scales(x_scales, token));
    await(partial);
#pragma unroll
    for (int token = 0; token < kOwn; ++token) {
      if (token + 2 < kOwn) ptx::ld_shared(x[token + 2], token_scales(x_scales, token + 2));
#pragma unroll
      for (int i = 0; i < 2 * kStageBlocks; ++i) {
        const int block = i / 2;
        const int sum = sum_of(token, i % 2);
        const float scale =
            __fmul_rn(__uint_as_float(x[token][block]), __uint_as_float(w[i % 2][block]));
        if (block == 0 || block < left) total_[sum] = fmaf(scale, partial[block][sum], total_[sum]);
      }
    }
  }

  __device__ __forceinline__ void promote_rows(float (&partial)[kStageBlocks][kSums],
                                               uint32_t w_scales, uint32_t x_scales, int left) {
    await(partial);
#pragma unroll
    for (int i = 0; i < kStageBlocks * kSums; ++i) {
      if (i < kSums || i / kSums < left) total_[i % kSums] += partial[i / kSums][i % kSums];
    }
    if (left > kStageBlocks) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int row = warp_ * kWarpRows + lane_index() / 4 + i % 2 * 8;
      float& sum = total_[sum_of(i / 2, i % 2)];
      sum = scaled(sum, shared_at<float>(w_scales + 4 * row),
                   shared_at<float>(token_scales(x_scales, i / 2)));
    }
  }

  __device__ __forceinline__ void find_targets(Span x) {
    const Divisor split = params_.tiling.split;
    const int count = warp_ < params_.tiling.live_warps() ? x.count : 0;
    const int part = is_ordered() ? work_.blocks.begin : work_.rank;
    const int offset = layout_.inboxes + 8 * (warp_ * 8 + lane_index() / 4);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int token = token_of(i);
      const uint32_t target =
          kRole == Role::kDown
              ? sorting().targets[work_.x.begin + x.begin + min(token, x.count - 1)]
              : target_of(token, part, params_.tiling.parts(), split);
      targets_[i] = token < count ? target + offset : 0;
      if constexpr (kRole != Role::kDown) ptx::pin(targets_[i]);
    }
  }

  // Under scales by row, each block goes with the token's scale alone.
  __device__ __forceinline__ void send_blocks(const Tile& tile,
                                              float (&partial)[kStageBlocks][kSums],
                                              uint32_t w_scales, uint32_t x_scales,
                                              int left) const {
    const uint32_t inbox =
        stage_.base + tile.inbox(layout_) + (work_.blocks.count - left) * kEntryBytes;
    const int to_scale = kEntryScales + 4 * warp_ - entry_offset(warp_ * kWarpRows);
    uint32_t w[kStageBlocks];
    ptx::ld_shared(w, w_scales + 16 * 2 * warp_);
    await(partial);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      uint32_t x[kStageBlocks];
      ptx::ld_shared(x, token_scales(x_scales, i));
      const uint32_t owner = targets_[i] >> kOwnerShift;
      const uint32_t entries = ptx::mapa(inbox + targets_[i] % (1 << kOwnerShift), owner);
      const uint32_t barrier = ptx::mapa(tile.inbox_barriers(stage_.base).full(), owner);
#pragma unroll
      for (int block = 0; block < kStageBlocks; ++block) {
        const bool sends = targets_[i] != 0 && block < left;
        const uint32_t entry = entries + block * kEntryBytes;
        const float scale = params_.by_block
                                ? __fmul_rn(__uint_as_float(x[block]), __uint_as_float(w[block]))
                                : __uint_as_float(x[0]);
        ptx::st_async_if(sends, entry,
                         float2{partial[block][sum_of(i, 0)], partial[block][sum_of(i, 1)]},
                         barrier);
        if (sends && lane_index() < 4)
          ptx::st_async(entry + to_scale, __float_as_uint(scale), barrier);
      }
    }
  }

  __device__ __forceinline__ void send(const Tile& tile, bool has_peers) const {
    const uint32_t inbox = stage_.base + tile.inbox(layout_);
    const auto pair = [&](int i) { return float2{total_[sum_of(i, 0)], total_[sum_of(i, 1)]}; };
    if (!has_peers) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (targets_[i] != 0) shared_at<float2>(inbox + targets_[i]) = pair(i);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t owner = targets_[i] >> kOwnerShift;
      ptx::st_async_if(targets_[i] != 0, ptx::mapa(inbox + targets_[i] % (1 << kOwnerShift), owner),
                       pair(i), ptx::mapa(tile.inbox_barriers(stage_.base).full(), owner));
    }
  }

  const Params& params_;
  const Layout& layout_;
  const Work<kRole>& work_;
  const int warp_;
  RingPosition stage_;
  uint32_t targets_[kOwn];  // In the first inbox, or 0 for no token.
  float total_[kSums];
};

}  // namespace ng::sm90::layer
