// What the two loops of the pipelined GEMM are given, and how they number their work.
#pragma once

#include <cstdint>

#include "core/divisor.hpp"
#include "cuda/common/decode/groups.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/pipelined_plan.hpp"
#include "cuda/portable/tile_order.hpp"
#include "cuda/ptx/access.cuh"

namespace ng::portable {

// Every format has the scales of a row's slab in one aligned word, (k >> shift) steps
// along the row.
struct ScaleSteps {
  uint32_t bytes = 0;
  int shift = 0;
};

struct LoopParams {
  GemmProblem problem;  // Its x is the widened copy, if there is one.
  TokenTileList list;
  // FP8: the scales are not just FP32, with one for all of a warp's weights in a stage. Products
  // are then added to the sums after each slab, and otherwise after each stage.
  bool any_scales;
  ScaleSteps x_steps;
  ScaleSteps w_steps;
  Divisor split;
  int part_depth;
  int stages;
  float deficit;  // Of the two widened operands together.
  float4* parts;  // Null without a split.
  bool whole_quads;
  // Of a balanced product. For each warp of the grid, the sums that it hands over, as [quad][lane],
  // and a flag that it raises then.
  Shares shares;
  float4* handed;
  uint32_t* flags;
  decode::Groups groups;  // Of MXFP4 and INT4.
};

Status launch_stream_loop(int variant, const cuda::Grid& grid, const LoopParams& params,
                          const Launch& launch);
Status launch_tile_loop(int variant, const cuda::Grid& grid, const LoopParams& params,
                        const Launch& launch);

// Of an operand's byte, in shared memory.
__device__ __forceinline__ uint32_t address_of(const OperandLayout& layout, uint32_t start,
                                               Place lane, Place known) {
  return ptx::opaque(start + ptx::opaque(layout.lane_offset(lane, known))) +
         layout.known_offset(known);
}

// A tile, and its part [begin, begin + depth) of K.
struct alignas(16) Job {
  OutputTile tile;
  int part;  // The tile's parts before this one.
  int begin;
  int depth;
  int later = 0;  // Of a balanced product: the K that later pieces have.
};

template <int kTokens, int kRows>
class Jobs {
 public:
  __device__ __forceinline__ explicit Jobs(const LoopParams& params)
      : params_(params), tiles_(params.problem, params.list) {}

  __device__ __forceinline__ int64_t count() const {
    return tiles_.count() * params_.split.value();
  }

  __device__ __forceinline__ Job operator[](int64_t item) const {
    const int split = params_.split.value();
    // Only products with few tiles are split.
    const int64_t tile = split == 1 ? item : static_cast<int>(item) / params_.split;
    const auto part = static_cast<int>(item - tile * split);
    const int begin = part * params_.part_depth;
    return {tiles_[tile], part, begin, piece_length(params_.problem.k, begin, params_.part_depth)};
  }

  // The one that a persistent block takes in this turn. If there is none, its depth is 0.
  __device__ __forceinline__ Job at_turn(uint32_t turn, int stage_depth) const {
    const Shares& shares = params_.shares;
    const bool whole = turn < shares.whole_waves();
    int64_t item = blockIdx.x + int64_t{turn} * gridDim.x;
    Piece piece;
    if (!whole) {
      piece = shares.piece(blockIdx.x, static_cast<int>(turn - shares.whole_waves()));
      item = shares.whole_waves() * gridDim.x + piece.tile;
    }
    if (whole ? item >= count() : !piece.exists()) return {};
    Job job = (*this)[item];
    if (!whole) {
      job.part = piece.earlier;
      job.begin = piece.first * stage_depth;
      job.later = max(job.depth - piece.end * stage_depth, 0);
      job.depth -= job.begin + job.later;
    }
    return job;
  }

 private:
  const LoopParams& params_;
  TileOrder<kTokens, kRows> tiles_;
};

// Where the sums of a job's first token and of the four columns from `col` go, under a split.
__device__ __forceinline__ float4* part_quad(const LoopParams& params, const Job& job, int col) {
  const int64_t row = job.part * params.problem.m + job.tile.row;
  return params.parts + ((row * part_pitch(params.problem) + job.tile.col + col) >> 2);
}

}  // namespace ng::portable
