// The layer loop's argument, and the walk through a CTA's work that all of its warps share.
#pragma once

#include "core/experts_problem.hpp"
#include "cuda/prologue/vector.cuh"
#include "cuda/sm90/common/ring.cuh"
#include "cuda/sm90/layer/layout.hpp"

namespace ng::sm90::layer {

using portable::Rows;

// x as it lies in memory: codes with their scales, or 16-bit values before a step.
struct Input {
  Rows x;
  Rows second;     // The residual, or the u beside each gate.
  Divisor blocks;  // The most of a CTA.
  int rows;
  int cols;
  int planes;
  Scaling scaling;
  bool pow2_scales;
  Rows scales;  // Of codes, or the given one.
  int64_t scale_col_stride;
  const void* norm_weight;
  int weight_bytes;  // Of one of its elements, or 0 without a norm.
  float weight_offset;
  float inverse_cols;
  float eps;
  Rows sum;
  Activation activation;
};

// The next GEMM's weights, of which L2 is asked for some pieces.
inline constexpr int kPieceBytes = 2048;
struct Preview {
  const char* data;
  int64_t expert_stride;
  Divisor pieces;  // Of one matrix.
  int covered;     // So many need no preview, since that grid loads them while it waits.
};

struct Params {
  Tiling tiling;
  int n;
  Rows w;
  int row_offset;
  bool early_weights;  // They start to load before the earlier grid ends.
  bool by_block;       // The weights' scales, or else by row.
  bool layered;        // Each expert has a layer of its own in the map.
  int groups;          // Of consumers: 1 or 2.
  int first_stages;    // They are loaded before x has arrived.
  int lead;            // The successor starts so many blocks before the last is asked for.
  Layout layout;
  Input input;
  Matrix w_scales;
  int out_cols;
  bool has_gate;
  ng_dtype gated_dtype;
  Activation gate;
  Epilogue epilogue;
  Preview preview;
  CUtensorMap w_map{};
};

// The named barriers. That of __syncthreads is 0.
enum NamedBarrier { kWorkersBarrier = 1 };

using RingPosition = Position<kRingBarriers>;

__device__ __forceinline__ Sorting& sorting() {
  return *reinterpret_cast<Sorting*>(shared_memory + kFirstFree);
}

constexpr int kSlotBits = 8;
constexpr uint32_t kNoExpertKey = 1U << 30;
__device__ __forceinline__ int expert_in(uint32_t key) { return key >> kSlotBits; }
__device__ __forceinline__ int slot_in(uint32_t key) { return key % kMostSlots; }

// An item of a cluster's work, and the how-manieth use of an inbox it is.
struct Tile {
  int row;  // The first of the weights.
  int run;  // kGateUp: whose expert.
  int use;
  bool is_reused;  // The inbox is needed again.
  bool is_last;

  __device__ BarrierPair inbox_barriers(uint32_t base) const {
    return ring_barriers<kInboxBarriers, 2>(use, base);
  }
  // From the first.
  __device__ int inbox(const Layout& layout) const { return (use & 1) * layout.inbox_bytes; }
};

// A tile of one matrix times some of the CTA's rows of x, over all of its K.
struct Job {
  int place;  // Of a sorted slot with its expert.
  Span x;

  template <Role kRole>
  __device__ int expert() const {
    return kRole == Role::kLinear ? 0 : uniform(expert_in(sorting().sorted[place]));
  }
};

// What a CTA has to do. All of its threads agree.
template <Role kRole>
struct Work {
  int cluster;
  int rank;
  Span blocks;
  Span x;            // Its rows. Under kDown they are sorted slots.
  int runs = 1;      // Of slots with one expert.
  int incoming = 0;  // Entries that it gets for each tile.

  __device__ explicit Work(const Params& params)
      : cluster(static_cast<int>(blockIdx.x) / params.tiling.split),
        rank(static_cast<int>(blockIdx.x) - cluster * params.tiling.split.value()),
        blocks(kRole == Role::kDown ? Span{0, params.tiling.k_blocks}
                                    : share_of(params.tiling.k_blocks, params.tiling.split, rank)),
        x{0, params.input.rows} {
    incoming = own_tokens(params, params.input.rows) * params.tiling.parts();
  }

  // Token t is finished by rank t % split.
  __device__ int own_tokens(const Params& params, int tokens) const {
    return (tokens - rank + params.tiling.split.value() - 1) / params.tiling.split;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Tiling& tiling, Visit&& visit) const {
    const int items = (kRole == Role::kGateUp ? runs : 1) * tiling.tiles.value();
    int use = 0;
#pragma unroll 1
    for (int item = cluster; item < items; item += tiling.clusters, ++use) {
      const int run = kRole == Role::kGateUp ? item / tiling.tiles : 0;
      visit(Tile{(item - run * tiling.tiles.value()) * tiling.box_rows, run, use,
                 item + 2 * tiling.clusters < items, item + tiling.clusters >= items});
    }
  }

  template <int kTokens, class Visit>
  __device__ __forceinline__ void for_each_job(const Tile& tile, Visit&& visit) const {
    if constexpr (kRole == Role::kLinear) {
      visit(Job{0, x});
    } else if constexpr (kRole == Role::kGateUp) {
      visit(Job{sorting().starts[tile.run], x});
    } else {
      int run = 0;
#pragma unroll 1
      for (int first = x.begin; first < x.end();) {
        const int end = uniform(sorting().starts[run + 1]);
        const int count = min(end - first, kTokens);
        visit(Job{first, {first - x.begin, count}});
        first += count;
        run += first == end;
      }
    }
  }
};

}  // namespace ng::sm90::layer
