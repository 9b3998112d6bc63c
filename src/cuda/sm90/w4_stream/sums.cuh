// The end of a tile in the 4-bit stream loop, from its warps' sums to the output.
//
// The consumers leave their sums in shared memory, and each thread then adds up four columns of a
// token. Where a cluster splits K, it sends them to the same thread of the token's owner, whose
// barrier counts the bytes and which adds them in rank order.
//
// Nothing hides these instructions' latencies, so the usual path is short and has few branches.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_stream/layout.hpp"

namespace ng::sm90::w4 {

// The loop's one argument.
struct StreamParams {
  MappedOperand w;
  MappedOperand x;
  StreamTuning tuning;
  StreamLayout layout;
  bool early_weights;  // They may be loaded before the earlier grid ends.
  bool evict_weights;
  bool vector_output;  // Of four 16-bit elements, with no addend.
  bool drains_ring;    // A block has several tiles, whose sums take the ring's place.
  Schedule schedule;
  Epilogue epilogue;
  MappedGroups groups;
};

// With `kDealt`, column q of an octet's sums is that of `quad_token(q)`.
template <int kTokens, bool kDealt>
class TileSums {
 public:
  // `base` is the address of the block's shared memory.
  __device__ TileSums(const StreamParams& params, int rank, uint32_t base, uint32_t thread)
      : params_(params), rank_(rank), base_(base), thread_(thread) {}

  // Every consumer calls it. The epilogue takes `sums` times `deficit`.
  __device__ __forceinline__ void store(const Tile& tile,
                                        const float (&sums)[kStrips][kTokens / 8][4], float deficit,
                                        float alpha) const {
    const StreamTuning& tuning = params_.tuning;
    const Epilogue& epilogue = params_.epilogue;
    const auto [group, first_row, count] = tile.tokens;
    auto [slab, token, row] = sum_place(tuning, thread_);
    const int col = tile.col + static_cast<int>(kSlab * slab + row);
    uint16_t* vector = epilogue.out.at<uint16_t>(group, first_row + token, 0) + col;
    uint32_t line = base_ + params_.layout.sums + sums_offset(kTokens, kSpans * slab, token, row);

    leave(sums);
#pragma unroll 1
    for (int left = count; left > 0; left -= 8 * tuning.teams) {
      bool live = token < count;
      float4 total = live ? block_sums(line) : float4{};
      if (tuning.split > 1) add_across_cluster(token, count, live, total);
      float values[] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (float& value : values) value = __fmul_rn(value, deficit);
      const Corner corner{group, first_row + token, col, live ? 1 : 0, params_.schedule.n - col};
      if (params_.vector_output) {
        apply_epilogue<QuadFragment>(epilogue, alpha, values, bias_at(epilogue, corner));
        uint32_t pairs[2];
        round_pairs(epilogue.out.dtype, values, pairs);
        if (corner.has(0, 0)) *reinterpret_cast<uint2*>(vector) = {pairs[0], pairs[1]};
      } else {
        finish<QuadFragment>(epilogue, false, corner, alpha, values);
      }
      token += 8;
      line += 8 * kSumPitch;
      vector += 8 * epilogue.out.row_stride;
    }
  }

 private:
  // Past the first barrier, the ring is idle and the last tile's sums have been read.
  __device__ __forceinline__ void leave(const float (&sums)[kStrips][kTokens / 8][4]) const {
    const uint32_t first = base_ + params_.layout.sums +
                           sums_offset(kTokens, thread_ / 32, thread_ % 4 * (kDealt ? 1 : 2),
                                       quad_row(thread_ / 4 % 8));
    const int consumers = 32 * params_.tuning.consumer_warps();
    ptx::bar_sync(1, consumers);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const int token = i / 4 * 8 + (kDealt ? quad_token(i % 2) : i % 2);
        const int row = 8 * strip + i / 2 % 2 * 32;
        shared_at<float>(first + token * kSumPitch + 4 * row) = sums[strip][i / 4][i % 4];
      }
    }
    ptx::bar_sync(1, consumers);
  }

  __device__ __forceinline__ float4 block_sums(uint32_t line) const {
    const auto of = [&](int warp) { return shared_at<float4>(line + warp * kTokens * kSumPitch); };
    const auto from = [&](int warp) {
      return (of(warp) + of(warp + 1)) + (of(warp + 2) + of(warp + 3));
    };
    return params_.tuning.teams > 1 ? from(0) + from(kSpans) : from(0);
  }

  // Only the owner's thread stays `live`.
  __device__ __forceinline__ void add_across_cluster(int token, int count, bool& live,
                                                     float4& total) const {
    const Divisor& split = params_.schedule.cluster_size;
    const int owner = token % split;
    const uint32_t inbox =
        base_ + params_.layout.inbox + (token - owner) * kInboxPitch + thread_ % 16 * 16;
    if (live) {
      ptx::st_async(ptx::mapa(inbox + rank_ * kInboxPitch, owner), total,
                    ptx::mapa(base_ + kInboxBarrier, owner));
    }
    if (thread_ == 0) {
      const int owned = (count + split.value() - 1 - rank_) / split;
      ptx::mbarrier_arrive_expect_tx(base_ + kInboxBarrier, owned * split.value() * kInboxPitch);
    }
    live = live && owner == rank_;
    __syncwarp();
    ptx::mbarrier_wait(base_ + kInboxBarrier, 0);
    float4 parts[NG_MAX_CLUSTER] = {};
#pragma unroll
    for (int source = 0; source < NG_MAX_CLUSTER; ++source) {
      if (live && source < split.value())
        parts[source] = shared_at<float4>(inbox + source * kInboxPitch);
    }
    total = parts[0];
#pragma unroll
    for (int source = 1; source < NG_MAX_CLUSTER; ++source) total = total + parts[source];
  }

  const StreamParams& params_;
  const int rank_;
  const uint32_t base_;
  const uint32_t thread_;
};

}  // namespace ng::sm90::w4
