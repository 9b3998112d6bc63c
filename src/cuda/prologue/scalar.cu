// The norm and the activations for any dtype, width and strides.
//
// A CTA takes a row, and goes along it once for each thing that needs all of it: the sum of
// squares, the row's amax, and the result. A thread reads back only sums that it wrote itself.
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"

namespace ng::portable {
namespace {

constexpr int kTeam = team_size(1);
constexpr int kThreads = 32 * kTeam;  // Team t holds the sum of lane t.
// Left to itself, ptxas aims at more on SM89, and spills.
constexpr int kBlocksPerSm = 1024 / kThreads;
constexpr int kRound = kThreads * kChunk;

// One chunk's place in a row of the result. It may reach outside, where it reads as 0.
struct Spot {
  int64_t row;
  int col;
  int count;

  template <ng_dtype kType>
  __device__ Chunk<kType> load(const Matrix& matrix, int step = 1, int offset = 0) const {
    using Element = typename Chunk<kType>::Element;
    const Element* const first = matrix.at<Element>(0, row, int64_t{col} * step + offset);
    Chunk<kType> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.insert(i, i < count ? first[i * step * matrix.col_stride] : Element{0});
    }
    return chunk;
  }

  template <ng_dtype kType>
  __device__ void store(const Matrix& matrix, const Chunk<kType>& chunk) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) *matrix.at<typename Chunk<kType>::Element>(0, row, col + i) = chunk.element(i);
    }
  }
};

// All threads make equally many calls.
template <class Body>
__device__ void for_each_spot(const PrologueProblem& problem, int64_t row, const Body& body) {
#pragma unroll 1
  for (int64_t first = 0; first < problem.cols; first += kRound) {
    const int col = static_cast<int>(first + threadIdx.x * kChunk);
    body(Spot{row, col, problem.cols - col});
  }
}

// Writes the sum with the residual on the way. The whole CTA calls it.
template <ng_dtype kType>
__device__ float find_inverse_rms(const PrologueProblem& problem, int64_t row, float inverse_cols) {
  const Norm& norm = problem.norm;
  float squares = 0;
  for_each_spot(problem, row, [&](const Spot& spot) {
    Chunk<kType> held[]{spot.load<kType>(problem.x)};
    if (norm.residual.present()) {
      held[0] = add_chunks(held[0], spot.load<kType>(norm.residual));
      spot.store(norm.sum, held[0]);
    }
    squares += tile_squares(held);
  });
  __shared__ float of_team[32];
  if (threadIdx.x % kTeam == 0) of_team[threadIdx.x / kTeam] = squares;
  __syncthreads();
  squares = of_team[threadIdx.x % 32];
  __syncthreads();  // The next row overwrites the array.
  return inverse_rms(squares, inverse_cols, norm.eps);
}

template <ng_dtype kType>
__device__ void evaluate(const PrologueProblem& problem, const Spot& spot, float factor,
                         Chunk<kType> (&results)[1]) {
  if (problem.is_norm()) {
    const Norm& norm = problem.norm;
    const Chunk<kType> values = spot.load<kType>(norm.sum.present() ? norm.sum : problem.x);
    results[0] = make_chunk<kType>([&](int i) {
      const float weight = i < spot.count ? load_float(norm.weight, 0, 0, spot.col + i) : 0;
      return normalized(values.value(i), factor, weight, norm.weight_offset);
    });
  } else {
    const Activation& activation = problem.activation;
    const int offset = activation.up_offset(problem.cols);
    results[0] = activate_chunk(activation, spot.load<kType>(problem.x, activation.step()),
                                spot.load<kType>(problem.x, activation.step(), offset));
  }
}

template <ng_dtype kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    prologue_scalar_kernel(const PrologueProblem problem, float inverse_cols,
                           const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  const auto scale_for = [&](uint32_t amax, int sharers) {
    return scale_from_amax(team_max(amax, sharers), NG_SCALE_AMAX, problem.pow2_scales);
  };
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < problem.rows; row += gridDim.x) {
    const float factor =
        problem.is_norm() ? find_inverse_rms<kType>(problem, row, inverse_cols) : 0;
    Chunk<kType> results[1];
    float scale = problem.scaling == Scaling::kGiven ? *problem.scale_of(0, 0) : 1;
    if (problem.scaling == Scaling::kRow) {
      uint32_t amax = 0;
      for_each_spot(problem, row, [&](const Spot& spot) {
        evaluate(problem, spot, factor, results);
        amax = max(amax, amax_of(results));
      });
      scale = scale_for(amax, kThreads);
      if (threadIdx.x == 0) *problem.scale_of(row, 0) = scale;
    }

    for_each_spot(problem, row, [&](const Spot& spot) {
      evaluate(problem, spot, factor, results);
      if (problem.scaling == Scaling::kGroup) {
        const int sharers = problem.group_shift == 5 ? 4 : kTeam;
        scale = scale_for(amax_of(results), sharers);
        if (threadIdx.x % sharers == 0 && spot.count > 0) *problem.scale_of(row, spot.col) = scale;
      }
      if (problem.scaling != Scaling::kNone) {
        spot.store(problem.out, encode_any(results[0], Scaler(scale)));
        return;
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < spot.count) store_float(problem.out, 0, row, spot.col + i, results[0].value(i));
      }
    });
  }
}

}  // namespace

Status scalar_prologue(const PrologueProblem& problem, const Config& /*config*/,
                       const Launch& launch) {
  return with_value_type(problem.x.dtype, [&](auto type) {
    return cuda::launch_kernel<prologue_scalar_kernel<decltype(type)::value>>(
        {cuda::blocks_for(problem.rows, launch.target), kThreads}, launch, problem,
        1 / static_cast<float>(std::max(problem.cols, 1)));
  });
}

}  // namespace ng::portable
