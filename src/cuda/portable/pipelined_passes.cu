// The small kernels before and after the pipelined GEMM.
#include "core/grouping.hpp"
#include "core/nvfp4.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/pipelined_gemm.hpp"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/portable/widen.hpp"
#include "cuda/ptx/grid.cuh"

namespace ng::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kRunLength = 16;

__device__ __forceinline__ Run load_run(const GemmProblem& problem, int64_t group, int64_t row,
                                        int64_t k) {
  if (problem.x.dtype == NG_UINT8) {
    return widen_nvfp4_run<false>(
        *reinterpret_cast<const uint2*>(problem.x.at<uint8_t>(group, row, k / 2)),
        *scale_address(problem.x_scale, problem.x_scale_layout, group, row, k / kNvfp4Block));
  }
  const uint8_t* codes = problem.x.at<uint8_t>(group, row, k);
  if (k + kRunLength <= problem.k) return widen_e4m3_run(*reinterpret_cast<const uint4*>(codes));
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if (k + i < problem.k) words[i / 4] |= uint32_t{codes[i]} << i % 4 * 8;
  }
  return widen_e4m3_run({words[0], words[1], words[2], words[3]});
}

// A block takes a row at a time. `pieces` blocks share one where the rows are few.
__global__ void __launch_bounds__(kThreads)
    widen_x(const __grid_constant__ GemmProblem problem, const Matrix wide, int pieces) {
  ptx::follow_earlier_grid();
  const int m = static_cast<int>(problem.m);
  for (int64_t item = blockIdx.x; item < x_matrices(problem) * m * pieces; item += gridDim.x) {
    const int64_t group = item / pieces / m;
    const int64_t row = item / pieces % m;
    const Grouping& grouping = problem.grouping;
    if (grouping.layout == GroupLayout::kMasked && row >= group_limit(grouping, m, group)) continue;
    for (int64_t k = (item % pieces * kThreads + threadIdx.x) * kRunLength; k < problem.k;
         k += int64_t{pieces} * kThreads * kRunLength) {
      const auto [pairs] = load_run(problem, group, row, k);
      auto* target = reinterpret_cast<uint4*>(wide.at<uint16_t>(group, row, k));
      target[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      target[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    add_parts(const __grid_constant__ GemmProblem problem, const float4* parts, int split,
              bool whole_quads) {
  constexpr int kInFlight = 7;
  ptx::follow_earlier_grid();
  const int64_t row_quads = part_pitch(problem) / 4;
  const int64_t quads = problem.m * row_quads;
  for (int64_t quad = int64_t{blockIdx.x} * kThreads + threadIdx.x; quad < quads;
       quad += int64_t{gridDim.x} * kThreads) {
    float4 sums = {};
    for (int first = 0; first < split; first += kInFlight) {
      float4 terms[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < split) terms[i] = parts[(first + i) * quads + quad];
      }
#pragma unroll
      for (const float4& term : terms) sums = sums + term;
    }
    QuadWriter(problem, whole_quads, 0, quad % row_quads * 4).write(quad / row_quads, sums);
  }
}

}  // namespace

Status launch_widen_x(const GemmProblem& problem, const Matrix& wide, const Launch& launch) {
  const int64_t resident = 16 * launch.target.sms();
  const int64_t rows = x_matrices(problem) * problem.m;
  const auto pieces = static_cast<int>(
      std::min(ceil_div(problem.k, kThreads * kRunLength), ceil_div(resident, rows)));
  const int64_t blocks = cuda::blocks_for(std::min(rows * pieces, 4 * resident), launch.target);
  return cuda::launch_kernel<widen_x>({blocks, kThreads}, launch, problem, wide, pieces);
}

Status launch_add_parts(const GemmProblem& problem, const float* parts, int split,
                        const Launch& launch) {
  const int64_t blocks = ceil_div(problem.m * part_pitch(problem), 4 * kThreads);
  return cuda::launch_kernel<add_parts>({cuda::blocks_for(blocks, launch.target), kThreads}, launch,
                                        problem, reinterpret_cast<const float4*>(parts), split,
                                        takes_whole_quads(problem.epilogue));
}

}  // namespace ng::portable
