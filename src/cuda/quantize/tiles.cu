// Quantises with a scale per block, group or row, reading each element from memory once.
//
// The elements of one scale are a tile, and a team loads all of it into registers, agrees on its
// amax, and encodes it. A tile too large for a CTA's registers is taken in rounds. The last round
// stays in registers, and the earlier ones wait in shared memory as far as that reaches; only what
// fits in neither is loaded again. A thread reads back nothing but its own part of shared memory.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/kernels.hpp"

namespace ng::portable {
namespace {

enum class Mode {
  kOneRound,  // Whole chunks, all in registers.
  kRounds,    // Whole chunks.
  kScalar,    // Single elements, in rounds.
};

// Two of the largest CTAs share an SM, unless their data alone would fill its registers.
template <ng_dtype kType, int kChunks>
constexpr int kCtasPerSm = Chunk<kType>::kWords* kChunks > 32 ? 1 : 2;

template <ng_dtype kType, int kChunks, Mode kMode>
__global__ void __launch_bounds__(kMaxTeam, kMode == Mode::kScalar ? 1 : kCtasPerSm<kType, kChunks>)
    quantize_tiles_kernel(const QuantProblem problem, const Teams teams, int rounds, int stashed,
                          const ptx::Successor successor) {
  constexpr bool kVector = kMode != Mode::kScalar;
  const int last_round = kMode == Mode::kOneRound ? 0 : (rounds - 1) * kChunks;
  const auto stash = [](int index) {
    extern __shared__ uint4 shared[];
    return shared + index * (Chunk<kType>::kWords / 4) * kMaxTeam + threadIdx.x;
  };

  for_each_share(problem, teams, [&](const Share& share) {
    Cursor<kType, kVector> values(problem.values, teams, share);
    // No memory has been touched so far, and this way the addressing overlaps the earlier grid.
    ptx::follow_earlier_grid(successor);
    Chunk<kType> held[kChunks];
    uint32_t amax = 0;
#pragma unroll 1
    for (int round = 0;; round += kChunks) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) held[i] = values.load();
      amax = max(amax, amax_of(held));
      if (round == last_round) break;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (round + i < stashed) held[i].store_whole(stash(round + i), kMaxTeam);
      }
    }

    const float scale =
        scale_from_amax(team_max(amax, teams.size()), problem.rule, problem.pow2_scales);
    if (share.leads) *problem.scale_of(share.group, share.row, share.col) = scale;

    const Scaler scaler(scale);
#pragma unroll 1
    for (int round = last_round;; round -= kChunks) {
      Cursor<NG_FLOAT8_E4M3, kVector> codes(problem.codes, teams, share, round);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        codes.store(encode(held[i], scaler, problem.rule, problem.pow2_scales));
      }
      if (round == 0) break;
      values = {problem.values, teams, share, round - kChunks};
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int index = round - kChunks + i;
        if (index < stashed) {
          held[i].load_whole(stash(index), kMaxTeam);
          values.skip();
        } else {
          held[i] = values.load();
        }
      }
    }
  });
}

template <ng_dtype kType, int kChunks, Mode kMode>
Status launch_tiles(const QuantProblem& problem, const Teams& teams, int threads,
                    const Launch& launch) {
  constexpr int kStaticBytes = 1024;  // Room for the reduction's own array.
  constexpr int kBytesPerChunk = kMaxTeam * sizeof(Chunk<kType>);
  const int rounds = std::max(1, ceil_div(teams.chunks_each(), kChunks));
  const int room = (launch.target.device->shared_bytes_per_block - kStaticBytes) / kBytesPerChunk;
  const int stashed = std::min((rounds - 1) * kChunks, room);
  const int64_t ctas = ceil_div(teams.tiles.count, threads / teams.size());
  return cuda::launch_kernel<quantize_tiles_kernel<kType, kChunks, kMode>>(
      {cuda::blocks_for(ctas, launch.target), threads, stashed * kBytesPerChunk}, launch, problem,
      teams, rounds, stashed);
}

}  // namespace

Status quantize_tiles(const QuantProblem& problem, const Config& config, const Launch& launch) {
  const int chunks = config.values[kQuantChunks];
  const Teams teams = form_teams(scale_tiles(problem), chunks);
  return with_value_type(problem.values.dtype, [&](auto type) {
    constexpr ng_dtype kType = decltype(type)::value;
    auto* launcher = launch_tiles<kType, 1, Mode::kOneRound>;
    if (chunks == 2) launcher = launch_tiles<kType, 2, Mode::kOneRound>;
    if (chunks == 4) launcher = launch_tiles<kType, 4, Mode::kOneRound>;
    if (chunks == 8) launcher = launch_tiles<kType, 8, Mode::kOneRound>;
    if (teams.chunks_each() > chunks)
      launcher = launch_tiles<kType, round_chunks(kType), Mode::kRounds>;
    if (config.values[kQuantVector] == 0)
      launcher = launch_tiles<kType, kScalarChunks, Mode::kScalar>;
    return launcher(problem, teams, config.values[kQuantThreads], launch);
  });
}

}  // namespace ng::portable
