// The kernels that sweep over pieces of rows: quantising per tensor, and dequantising.
//
// A computed scale per tensor takes two kernels. Each CTA of the first leaves its amax in scratch,
// and each CTA of the second combines them all, so nothing needs clearing and nothing is atomic.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/kernels.hpp"

namespace ng::portable {
namespace {

// Calls `body(share, chunks)` with each of this thread's shares of a matrix, once it is loaded.
template <ng_dtype kType, bool kVector, class Body>
__device__ void sweep(const QuantProblem& problem, const Teams& teams, const Matrix& matrix,
                      const Body& body) {
  for_each_share(problem, teams, [&](const Share& share) {
    Cursor<kType, kVector> cursor(matrix, teams, share);
    Chunk<kType> held[kSweepChunks];
#pragma unroll
    for (int i = 0; i < kSweepChunks; ++i) held[i] = cursor.load();
    body(share, held);
  });
}

template <ng_dtype kType, bool kVector>
__global__ void __launch_bounds__(kSweepThreads)
    amax_kernel(const QuantProblem problem, const Teams teams, uint32_t* partials,
                const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  uint32_t amax = 0;
  sweep<kType, kVector>(problem, teams, problem.values,
                        [&](const Share&, const auto& held) { amax = max(amax, amax_of(held)); });
  amax = team_max(amax, kSweepThreads);
  if (threadIdx.x == 0) partials[blockIdx.x] = amax;
}

template <ng_dtype kType, bool kVector>
__global__ void __launch_bounds__(kSweepThreads)
    encode_kernel(const QuantProblem problem, const Teams teams, const uint32_t* partials,
                  unsigned partial_count, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  float scale = 0;
  if (problem.rule == NG_SCALE_GIVEN) {
    scale = *problem.scale_of(0, 0, 0);
  } else {
    uint32_t amax = 0;
#pragma unroll
    for (unsigned first = 0; first < kMaxPartials; first += kSweepThreads) {
      if (first + threadIdx.x < partial_count) amax = max(amax, partials[first + threadIdx.x]);
    }
    scale = scale_from_amax(team_max(amax, kSweepThreads), problem.rule, problem.pow2_scales);
    if (blockIdx.x == 0 && threadIdx.x == 0) *problem.scale_of(0, 0, 0) = scale;
  }

  const Scaler scaler(scale);
  sweep<kType, kVector>(problem, teams, problem.values, [&](const Share& share, const auto& held) {
    Cursor<NG_FLOAT8_E4M3, kVector> codes(problem.codes, teams, share);
#pragma unroll
    for (const Chunk<kType>& chunk : held) {
      codes.store(problem.rule == NG_SCALE_GIVEN
                      ? encode_any(chunk, scaler)
                      : encode(chunk, scaler, problem.rule, problem.pow2_scales));
    }
  });
}

template <ng_dtype kType, bool kVector>
__global__ void __launch_bounds__(kSweepThreads)
    decode_kernel(const QuantProblem problem, const Teams teams, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  sweep<NG_FLOAT8_E4M3, kVector>(
      problem, teams, problem.codes, [&](const Share& share, const auto& held) {
        // Blocks are multiples of a chunk wide, so a chunk has one scale.
        float scales[kSweepChunks];
#pragma unroll
        for (int i = 0; i < kSweepChunks; ++i) {
          const int64_t col = share.col + i * teams.col_step();
          scales[i] = i < share.chunks ? *problem.scale_of(share.group, share.row, col) : 0;
        }
        Cursor<kType, kVector> values(problem.values, teams, share);
#pragma unroll
        for (int i = 0; i < kSweepChunks; ++i) {
          values.store(convert<kType>(held[i], [&](float code) { return code * scales[i]; }));
        }
      });
}

// A warp to each piece of a row, or a smaller team where rows are short.
Teams sweep_teams(const QuantProblem& problem) {
  const int64_t cols = std::clamp<int64_t>(problem.cols, 1, 32 * kSweepChunks * kChunk);
  return form_teams(row_pieces(problem, static_cast<int>(cols)), kSweepChunks);
}

cuda::Grid sweep_grid(const Teams& teams, const Launch& launch) {
  const int64_t ctas = ceil_div(teams.tiles.count, kSweepThreads / teams.size());
  return {cuda::blocks_for(ctas, launch.target), kSweepThreads};
}

template <ng_dtype kType, bool kVector>
Status launch_encode(const QuantProblem& problem, const Launch& launch) {
  const Teams teams = sweep_teams(problem);
  cuda::Grid grid = sweep_grid(teams, launch);
  auto* const partials = static_cast<uint32_t*>(launch.scratch);
  if (problem.rule != NG_SCALE_GIVEN) {
    constexpr int kCtasPerSm = 4;  // Few enough to be resident at once, whatever the type.
    grid.blocks = std::min<int64_t>({grid.blocks, kCtasPerSm * launch.target.sms(), kMaxPartials});
    NG_TRY((cuda::launch_kernel<amax_kernel<kType, kVector>>(grid, launch.before_another(), problem,
                                                             teams, partials)));
  }
  return cuda::launch_kernel<encode_kernel<kType, kVector>>(grid, launch, problem, teams, partials,
                                                            static_cast<unsigned>(grid.blocks));
}

// Calls `body` with the type of the values and whether they move as vectors, both as constants.
template <class Body>
Status with_access(const QuantProblem& problem, const Config& config, const Body& body) {
  return with_value_type(problem.values.dtype, [&](auto type) {
    return config.values[kQuantVector] != 0 ? body(type, std::true_type{})
                                            : body(type, std::false_type{});
  });
}

}  // namespace

Status quantize_tensor(const QuantProblem& problem, const Config& config, const Launch& launch) {
  return with_access(problem, config, [&](auto type, auto vector) {
    return launch_encode<type, vector>(problem, launch);
  });
}

Status dequantize(const QuantProblem& problem, const Config& config, const Launch& launch) {
  const Teams teams = sweep_teams(problem);
  const cuda::Grid grid = sweep_grid(teams, launch);
  return with_access(problem, config, [&](auto type, auto vector) {
    return cuda::launch_kernel<decode_kernel<type, vector>>(grid, launch, problem, teams);
  });
}

}  // namespace ng::portable
