// Widens NVFP4 tokens to FP16 for the tile loop, in the order of `permuted_chunk`.
//
// Sixteen lanes take a stage of a row. A quad reads one block of each span, and each of its lanes
// writes its own pair of both words, so that every store fills whole sectors.
#include "core/divisor.hpp"
#include "core/nvfp4.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/w4_tile/plan.hpp"

namespace ng::sm90::w4 {
namespace {

using Decoder = decode::Nvfp4<NG_FLOAT16>;
static_assert(std::ranges::all_of(kDesigns, [](const Design& design) {
  return !design.packed() || (design.x == formats::kNvfp4 && design.w == design.x);
}));

constexpr int kThreads = 256;
constexpr int kTeam = 16;
constexpr int kTeams = kThreads / kTeam;

struct Source {
  Matrix codes;
  Matrix scales;
  ScaleLayout layout;
  int scale_cols;
  Divisor stages;  // Of a row.
  Divisor rows;
  int count;  // Of the stages of all rows.
};

__global__ void __launch_bounds__(kThreads)
    widen_tokens_kernel(const Source source, uint4* wide, const ptx::Successor successor) {
  const int block = threadIdx.x % kTeam / 4;
  const int pair = threadIdx.x % 4;
  const int scale_step = 4 * scale_tile_rows(source.layout);
  ptx::follow_earlier_grid(successor);
#pragma unroll 1
  for (int64_t item = int64_t{blockIdx.x} * kTeams + threadIdx.x / kTeam; item < source.count;
       item += int64_t{gridDim.x} * kTeams) {
    const int line = static_cast<int>(item) / source.stages;
    const int col = static_cast<int>(item) % source.stages * kStageRuns + block;
    const int group = line / source.rows;
    const int row = line % source.rows;
    const auto* blocks =
        reinterpret_cast<const uint2*>(source.codes.at<uint8_t>(group, row, 0)) + col;
    const uint8_t* scale = scale_address(source.scales, source.layout, group, row, col);

    uint2 codes[kSpans] = {};
    uint32_t bytes[kSpans] = {};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (col + 4 * span >= source.scale_cols) continue;
      codes[span] = blocks[4 * span];
      bytes[span] = scale[span * scale_step];
    }
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const auto of_span = [&](int span) {
        const uint32_t last = (word == 0 ? codes[span].x : codes[span].y) << 4 * (3 - pair);
        const uint32_t scales = ptx::prmt(bytes[span & 2], bytes[span | 1], 0x40) & 0x7F7F;
        return decode::scale_pair<NG_FLOAT16>(Decoder::apart(last, 3), Decoder::scales(scales),
                                              span % 2);
      };
      wide[item * (kStageK / 8) + permuted_chunk(2 * block + word, pair)] = {
          of_span(0), of_span(1), of_span(2), of_span(3)};
    }
  }
}

}  // namespace

Status widen_tokens(const GemmProblem& problem, int64_t layers, void* wide, const Launch& launch) {
  const auto stages = static_cast<int>(ceil_div(problem.k, kStageK));
  const Source source{problem.x.codes,
                      problem.x.scales,
                      problem.x.scale_layout,
                      static_cast<int>(problem.k / kNvfp4Block),
                      Divisor(stages),
                      Divisor(static_cast<int>(problem.m)),
                      static_cast<int>(layers * problem.m * stages)};
  const cuda::Grid grid{cuda::blocks_for(ceil_div(source.count, kTeams), launch.target), kThreads};
  return cuda::launch_kernel<widen_tokens_kernel>(grid, launch.before_another(), source,
                                                  static_cast<uint4*>(wide));
}

}  // namespace ng::sm90::w4
