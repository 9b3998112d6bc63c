// From a pair of rounded tiles (gating.hpp) to an activation's result, with the arithmetic and the
// bits of the prologue's kernels.
//
// Consumers would leave the tensor cores idle for 3000 cycles a tile to do this. So a warpgroup of
// finishers does it while they compute the next. Each block has one pair of barriers for the tiles
// of both: the consumers of both arrive on `full`, and the finishers of both on `empty`.
#pragma once

#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/peer_reads.cuh"
#include "cuda/sm90/common/gating.hpp"
#include "cuda/sm90/common/ring.cuh"

namespace ng::sm90 {

__device__ __forceinline__ int pair_rank() { return static_cast<int>(blockIdx.x % 2); }

// A warp's arrival in both blocks. Each lane arrives in its own, or racecheck could not follow it.
__device__ __forceinline__ void arrive_in_pair(uint32_t barrier) {
  __syncwarp();
  ptx::mbarrier_arrive(barrier);
  if (lane_index() == 0) ptx::mbarrier_arrive_cluster(ptx::mapa(barrier, pair_rank() ^ 1));
}

// What a barrier then expects, if so many warps of each block arrive.
constexpr int arrivals_in_pair(int warps) { return warps * (32 + 1); }

__device__ __forceinline__ void initialise_tile_barriers(const BarrierPair& tiles,
                                                         int consumer_warps) {
  ptx::mbarrier_init(tiles.full(), arrivals_in_pair(consumer_warps));
  ptx::mbarrier_init(tiles.empty(), arrivals_in_pair(kFinisherWarps));
}

__device__ __forceinline__ void publish_tile(const BarrierPair& tiles) {
  ptx::fence_release_shared();
  arrive_in_pair(tiles.full());
}

__device__ __forceinline__ void await_tiles(const BarrierPair& tiles) {
  tiles.wait_full();
  ptx::fence_acquire_shared();
}

using Sums = portable::Chunk<NG_BFLOAT16>;

// The first result of a lane's chunk, among the pair's.
__device__ __forceinline__ int chunk_col(int chunk) {
  return (chunk * kRowLanes + lane_index() % kRowLanes) * portable::kChunk;
}

// `offset_of(col)` is where a sum of this lane's token lies in a block's shared memory.
template <class Offset>
__device__ __forceinline__ void activate_chunks(const Activation& activation,
                                                const Offset& offset_of, Sums (&results)[2]) {
  const auto load = [&](bool has_gate, bool interleaved, int chunk, bool up) {
    const SumsAt at = sums_of(has_gate, interleaved, pair_rank(), chunk_col(chunk), up);
    Sums sums;
    ptx::ld_cluster(sums.words, ptx::mapa(shared_address(offset_of(at.col)), at.rank));
    return sums;
  };
  if (portable::is_plain_swiglu(activation)) {
    const Sums gates[]{load(true, false, 0, false), load(true, false, 1, false)};
    const Sums ups[]{load(true, false, 0, true), load(true, false, 1, true)};
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      results[c] = portable::make_chunk<NG_BFLOAT16>(
          [&](int i) { return swiglu<cuda::FastMath>(gates[c].value(i), ups[c].value(i)); });
    }
    return;
  }
#pragma unroll 1
  for (int c = 0; c < 2; ++c) {
    Sums gates = load(activation.has_gate(), activation.interleaved, c, false);
    Sums ups = load(activation.has_gate(), activation.interleaved, c, true);
    if (activation.interleaved) portable::separate(gates, ups);
    results[0] = results[1];
    results[1] = portable::activate_chunk(activation, gates, ups);
  }
}

// The whole warp calls it. `col` is the pair's first result.
__device__ __forceinline__ void store_chunks(const Matrix& out, const Gating& gating, int group,
                                             int row, int col, bool exists,
                                             const Sums (&results)[2]) {
  const auto store = [&](auto convert) {
    using Element = typename decltype(convert(results[0]))::Element;
    Element* first = out.at<Element>(0, row, 0) + (col + chunk_col(0));
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const auto chunk = convert(results[c]);
      if (exists) chunk.store_whole(first + c * kRowLanes * portable::kChunk);
    }
  };
  if (gating.scaling == Scaling::kGroup) {
    const uint32_t amax = portable::team_max(portable::amax_of(results), kRowLanes);
    const float scale = scale_from_amax(amax, NG_SCALE_AMAX, gating.pow2_scales);
    if (exists && chunk_col(0) == 0) *gating.scale.at<float>(0, row, col / kScaleBlock) = scale;
    const Scaler scaler(scale);
    store([&](const Sums& chunk) {
      return portable::encode(chunk, scaler, NG_SCALE_AMAX, gating.pow2_scales);
    });
  } else if (gating.scaling == Scaling::kGiven) {
    const Scaler scaler(*gating.scale.at<float>(group, 0, 0));
    store([&](const Sums& chunk) { return portable::encode_any(chunk, scaler); });
  } else {
    store([](const Sums& chunk) { return chunk; });
  }
}

// A warp's turns, at least one, at `tokens`, the first of which is token `skipped` of the tiles. A
// turn may reach past them, where the tiles hold anything. `offset_of(token, col)` is as above.
template <class Offset>
__device__ __forceinline__ void finish_tokens(const Matrix& out, const Gating& gating,
                                              const TokenTile& tokens, int skipped, int col,
                                              Turns turns, const Offset& offset_of) {
  int first = turns.first;
#pragma unroll 1
  do {
    const int token = first + lane_index() / kRowLanes;
    Sums results[2];
    activate_chunks(
        gating.activation, [&](int sum) { return offset_of(skipped + token, sum); }, results);
    store_chunks(out, gating, tokens.group, tokens.row + token, col, token < tokens.count, results);
    first += turns.step;
  } while (first < tokens.count);
}

}  // namespace ng::sm90
