// The end of a tile in the NVFP4 stream loop, from its warps' sums to the output.
//
// The consumers leave their sums in the idle ring, and each thread then adds up four columns of a
// token. Where a cluster splits K, it sends them to the same thread of the token's owner, whose
// barrier counts the bytes and which adds them in rank order.
//
// Nothing hides these instructions' latencies, so the usual path is short and has few branches.
#pragma once

#include "cuda/ptx/named_barrier.cuh"
#include "cuda/sm90/common/store.cuh"
#include "cuda/sm90/w4_stream/params.cuh"

namespace ng::sm90::nvfp4 {

template <int kTokens>
class TileSums {
 public:
  // `base` is the address of the block's shared memory.
  __device__ TileSums(const StreamParams& params, const Share& share, uint32_t base,
                      uint32_t thread)
      : params_(params), share_(share), base_(base), thread_(thread) {}

  // Every consumer calls it. The output is `sums` times `deficit` times `alpha`.
  __device__ __forceinline__ void store(const float (&sums)[kStrips][kTokens / 8][4], float deficit,
                                        float alpha) const {
    const StreamTuning& tuning = params_.tuning;
    const uint32_t slab = thread_ / 128 & tuning.slab_shift();
    int token = static_cast<int>(thread_ / 16 - 8 * slab);
    const int count = min(params_.x.rows - share_.token, kTokens);
    const int col = share_.col + static_cast<int>(kSlab * slab + thread_ % 16 * 4);
    const Matrix& out = params_.epilogue.out;
    uint16_t* vector = out.at<uint16_t>(share_.group, share_.token + token, 0) + col;
    uint32_t line = base_ + sums_offset(kTokens, kSpans * slab, token, thread_ % 16 * 4);

    leave(sums);
#pragma unroll 1
    for (int left = count; left > 0; left -= 8 * tuning.teams) {
      bool live = token < count;
      float4 total = live ? block_sums(line) : float4{};
      if (tuning.split > 1) add_across_cluster(token, count, live, total);
      float values[] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (float& value : values) value = __fmul_rn(__fmul_rn(value, deficit), alpha);
      live = live && col < params_.w.rows;
      if (params_.vector_output) {
        uint32_t pairs[2];
        if (params_.epilogue.bias.present()) add_bias(col, values);
        round_pairs(out.dtype, values, pairs);
        if (live) *reinterpret_cast<uint2*>(vector) = {pairs[0], pairs[1]};
      } else {
        store_singly(live, token, col, values);
      }
      token += 8;
      line += 8 * kSumPitch;
      vector += 8 * out.row_stride;
    }
  }

 private:
  __device__ static float4 add(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }

  __device__ __forceinline__ void leave(const float (&sums)[kStrips][kTokens / 8][4]) const {
    const uint32_t first =
        base_ + sums_offset(kTokens, thread_ / 32, thread_ % 4 * 2, quad_row(thread_ / 4 % 8));
    const int consumers = 32 * params_.tuning.consumer_warps();
    ptx::bar_sync(1, consumers);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const int token = i / 4 * 8 + i % 2;
        const int row = 8 * strip + i / 2 % 2 * 32;
        shared_at<float>(first + token * kSumPitch + 4 * row) = sums[strip][i / 4][i % 4];
      }
    }
    ptx::bar_sync(1, consumers);
  }

  __device__ __forceinline__ float4 block_sums(uint32_t line) const {
    const auto of = [&](int warp) { return shared_at<float4>(line + warp * kTokens * kSumPitch); };
    const auto from = [&](int warp) {
      return add(add(of(warp), of(warp + 1)), add(of(warp + 2), of(warp + 3)));
    };
    return params_.tuning.teams > 1 ? add(from(0), from(kSpans)) : from(0);
  }

  // Only the owner's thread stays `live`.
  __device__ __forceinline__ void add_across_cluster(int token, int count, bool& live,
                                                     float4& total) const {
    const Divisor& split = params_.split;
    const int owner = token % split;
    const uint32_t inbox =
        base_ + params_.layout.inbox + (token - owner) * kInboxPitch + thread_ % 16 * 16;
    if (live) {
      ptx::st_async(ptx::mapa(inbox + share_.rank * kInboxPitch, owner), total,
                    ptx::mapa(base_ + kInboxBarrier, owner));
    }
    if (thread_ == 0) {
      const int owned = (count + split.value() - 1 - share_.rank) / split;
      ptx::mbarrier_arrive_expect_tx(base_ + kInboxBarrier, owned * split.value() * kInboxPitch);
    }
    live = live && owner == share_.rank;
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
    for (int source = 1; source < NG_MAX_CLUSTER; ++source) total = add(total, parts[source]);
  }

  __device__ __forceinline__ void add_bias(int col, float (&values)[4]) const {
    const Matrix& bias = params_.epilogue.bias;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value =
          read_if(col < params_.w.rows, bias, bias.offset(share_.group, 0, col + i));
      values[i] = __fadd_rn(values[i], value);
    }
  }

  __device__ __forceinline__ void store_singly(bool live, int token, int col,
                                               const float (&values)[4]) const {
    const Epilogue& epilogue = params_.epilogue;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      if (!live || col + i >= params_.w.rows) continue;
      const float low = i == 0 ? values[0] : values[1];
      const float high = i == 2 ? values[2] : values[3];
      float value = i < 2 ? low : high;
      if (epilogue.bias.present()) {
        value = __fadd_rn(value, load_float(epilogue.bias, share_.group, 0, col + i));
      }
      store_float(epilogue.out, share_.group, share_.token + token, col + i, value);
    }
  }

  const StreamParams& params_;
  const Share& share_;
  const uint32_t base_;
  const uint32_t thread_;
};

}  // namespace ng::sm90::nvfp4
