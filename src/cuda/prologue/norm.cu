// RMSNorm of 16-bit rows that stay in a CTA's registers, so that each element is read once.
//
// A thread with one chunk is for latency. It asks L2 for its weights before the PDL wait, and loads
// them with the values, so all has arrived after one round trip. A thread with four has no
// registers for that, and counts on other CTAs to have brought the weights into L1.
#include "cuda/prologue/vector.cuh"

namespace ng::portable {
namespace {

struct NormParams {
  Rows residual;
  Rows sum;
  const void* weight;
  float weight_offset;
  float inverse_cols;
  float eps;
  bool has_wide_weight;
};

// A chunk of the weight, which is of the values' type or FP32.
template <ng_dtype kType>
class Weights {
 public:
  __device__ static const char* address(const NormParams& norm, int col) {
    return static_cast<const char*>(norm.weight) + col * (norm.has_wide_weight ? 4 : 2);
  }

  __device__ void load(const NormParams& norm, int col) {
    low_.load_whole(address(norm, col));
    if (norm.has_wide_weight) high_.load_whole(address(norm, col) + sizeof low_);
  }

  __device__ float value(const NormParams& norm, int i) const {
    return norm.has_wide_weight ? bits_to_float((i < 4 ? low_ : high_).words[i % 4])
                                : low_.value(i);
  }

 private:
  Chunk<kType> low_;
  Chunk<kType> high_;
};

template <ng_dtype kType, int kChunks, Scaling kScaling>
__global__ void __launch_bounds__(kMaxPrologueThreads)
    rms_norm_kernel(const VectorParams params, const NormParams norm,
                    const ptx::Successor successor) {
  constexpr int kTeam = team_size(kChunks);
  __shared__ float of_tile[kMaxPrologueThreads / kTeam];

  for_each_place<kChunks, true>(params, [&](const Place<kChunks>& place) {
    const uint16_t* const x = params.x.at<uint16_t>(place.row, place.col);
    const uint16_t* const residual = norm.residual.at<uint16_t>(place.row, place.col);
    if (kChunks == 1 && place.has(0)) ptx::prefetch_l2(Weights<kType>::address(norm, place.col));
    ptx::follow_earlier_grid(successor);

    Writer<kScaling> writer(params);
    Chunk<kType> held[kChunks];
    Weights<kType> weights;
    if (kChunks == 1 && place.has(0)) weights.load(norm, place.col);
    place.load(held, x);
    if (norm.residual.data != nullptr) {
      Chunk<kType> added[kChunks];
      place.load(added, residual);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        held[c] = add_chunks(held[c], added[c]);
        place.store(c, held[c], norm.sum);
      }
    }

    const float squares = tile_squares(held);
    if (threadIdx.x % kTeam == 0) of_tile[threadIdx.x / kTeam] = squares;
    __syncthreads();
    float lane_squares = 0;
#pragma unroll
    for (int first = 0; first < kMaxPrologueThreads / kTeam; first += 32) {
      const int tile = first + static_cast<int>(threadIdx.x % 32);
      if (tile < params.tiles.value()) lane_squares += of_tile[tile];
    }
    const float factor = inverse_rms(lane_squares, norm.inverse_cols, norm.eps);

#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (kChunks > 1) weights = {};
      if (kChunks > 1 && place.has(c)) weights.load(norm, place.col + c * place.kStep);
      held[c] = make_chunk<kType>([&](int i) {
        return normalized(held[c].value(i), factor, weights.value(norm, i), norm.weight_offset);
      });
    }
    writer.write(place, held);
  });
}

}  // namespace

Status vector_norm(const PrologueProblem& problem, const Config& config, const Launch& launch) {
  const VectorParams params(problem, config);
  const Norm& norm = problem.norm;
  const NormParams own{Rows(norm.residual),
                       Rows(norm.sum),
                       norm.weight.data,
                       norm.weight_offset,
                       1 / static_cast<float>(problem.cols),
                       norm.eps,
                       norm.weight.dtype == NG_FLOAT32};
  return with_variant(problem, config, [&]<ng_dtype kType, int kChunks, Scaling kScaling>() {
    return cuda::launch_kernel<rms_norm_kernel<kType, kChunks, kScaling>>(
        params.grid(config, launch), launch, params, own);
  });
}

}  // namespace ng::portable
