// From the first GEMM's result to the second one's input, with the bits of the prologue's kernels.
#include "cuda/experts/rows.cuh"

namespace ng::portable {
namespace {

constexpr int kMaxRowThreads = 256;

// Every function of zeros is zero, so what lies outside a row adds nothing to an amax.
template <ng_dtype kType, bool kPlainSwiglu>
__device__ __forceinline__ Chunk<kType> activated(const ExpertsProblem& problem, Spot at, int cols,
                                                  int expert) {
  const Activation& activation = problem.activation;
  const bool interleaved = !kPlainSwiglu && activation.interleaved;
  const int step = interleaved ? 2 : 1;
  const int offset = kPlainSwiglu ? cols : interleaved ? kChunk : activation.up_offset(cols);
  const bool whole = cols % kChunk == 0;
  Matrix from = problem.gate_up.out;
  from.col_stride = 1;
  at.col *= step;
  auto gate = load_chunk<kType>(from, at, cols * step, whole);
  from.data = from.at<uint16_t>(0, 0, offset);
  auto up = load_chunk<kType>(from, at, interleaved ? 2 * cols - kChunk : cols, whole);
  if constexpr (kPlainSwiglu) {
    return make_chunk<kType>(
        [&](int i) { return swiglu<cuda::FastMath>(gate.value(i), up.value(i)); });
  } else {
    if (interleaved) separate(gate, up);
    return activate_chunk(activation, gate, up, problem.up_scale.or_one(expert));
  }
}

template <ng_dtype kType, Scaling kScaling, bool kPlainSwiglu>
__global__ void __launch_bounds__(kScaling == Scaling::kRow ? kMaxRowThreads : kStepThreads)
    activate_kernel(const __grid_constant__ ExpertsProblem problem,
                    const ptx::Successor successor) {
  const ExpertProduct& down = problem.down;
  const unsigned rows = __ldcg(problem.ends + problem.experts - 1);
  const auto expert_of = [&](unsigned row) {
    const bool matters = !kPlainSwiglu || kScaling == Scaling::kGiven;
    return matters && problem.row_experts != nullptr && row < rows ? problem.row_experts[row] : 0;
  };

  if constexpr (kScaling == Scaling::kRow) {
    ptx::follow_earlier_grid(successor);
#pragma unroll 1
    for (unsigned row = blockIdx.x; row < rows; row += gridDim.x) {
      const int expert = expert_of(row);
      const auto load = [&](int col) {
        return activated<kType, kPlainSwiglu>(problem, {row, col}, down.k, expert);
      };
      quantize_row(down, static_cast<int>(blockDim.x), load,
                   [&](const auto& converted) { converted.store(row); });
    }
  } else {
    Walk<kScaleBlock> walk(down.k);
    ptx::follow_earlier_grid(successor);
#pragma unroll 1
    for (Spot at = walk.next(); __any_sync(kWholeWarp, at.row < rows); at = walk.next()) {
      const int cols = at.row < rows ? down.k : 0;
      const int expert = expert_of(at.row);
      const float scale = kScaling == Scaling::kGiven ? down.given_scale.or_one(expert) : 1;
      const Chunk<kType> values[] = {activated<kType, kPlainSwiglu>(problem, at, cols, expert)};
      const Converted<kScaling, 1> converted(down, values, at.col, scale);
      if (at.col < cols) converted.store(at.row);
    }
  }
}

cuda::Grid grid_for(const ExpertsProblem& problem, const Target& target) {
  if (problem.down.scaling != Scaling::kRow) {
    return Walk<kScaleBlock>::grid(problem.slots(), problem.intermediate(), target);
  }
  constexpr int kMaxBlocksPerSm = 32;
  const int threads =
      std::min<int>(Walk<32 * kChunk>::width(problem.intermediate()), kMaxRowThreads);
  return {cuda::blocks_for(std::min(problem.slots(), kMaxBlocksPerSm * target.sms()), target),
          threads};
}

}  // namespace

Status activate_rows(const ExpertsProblem& problem, const Launch& launch) {
  const cuda::Grid grid = grid_for(problem, launch.target);
  const bool is_plain = is_plain_swiglu(problem.activation) && !problem.up_scale.present();
  return with_inner_dtype(problem, [&](auto type) {
    return with_scaling(problem.down.scaling, [&](auto scaling) {
      constexpr ng_dtype kType = decltype(type)::value;
      return is_plain ? cuda::launch_kernel<activate_kernel<kType, scaling(), true>>(grid, launch,
                                                                                     problem)
                      : cuda::launch_kernel<activate_kernel<kType, scaling(), false>>(grid, launch,
                                                                                      problem);
    });
  });
}

}  // namespace ng::portable
