// The activations of 16-bit rows. Plain SwiGLU has kernels of its own, with no branch in them.
#include "cuda/prologue/vector.cuh"

namespace ng::portable {
namespace {

// Left to aim at a full SM, the compiler delays half of a thread's loads to save registers.
template <ng_dtype kType, int kChunks, Scaling kScaling, bool kPlainSwiglu>
__global__ void __launch_bounds__(kScaling == Scaling::kRow ? max_row_threads(!kPlainSwiglu)
                                                            : kMaxDealtThreads,
                                  kScaling == Scaling::kRow ? 1 : 2 + kPlainSwiglu)
    activate_kernel(const VectorParams params, const Activation activation,
                    const ptx::Successor successor) {
  const bool interleaved = !kPlainSwiglu && activation.interleaved;
  const int step = interleaved ? 2 : 1;
  const int offset = kPlainSwiglu  ? params.cols
                     : interleaved ? kChunk
                                   : activation.up_offset(params.cols);

  constexpr bool kWholeRows = needs_whole_rows(false, kScaling);
  for_each_place<kChunks, kWholeRows>(params, [&](const Place<kChunks>& place) {
    const uint16_t* const x = params.x.at<uint16_t>(place.row, place.col * step);
    ptx::follow_earlier_grid(successor);

    Writer<kScaling> writer(params);
    Chunk<kType> gates[kChunks];
    Chunk<kType> ups[kChunks];
    place.load(gates, x, place.kStep * step);
    place.load(ups, x + offset, place.kStep * step);
    if (interleaved) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) separate(gates[c], ups[c]);
    }

    // Every function of zeros is zero, so what lies outside a row adds nothing to an amax.
    Chunk<kType> results[kChunks];
    // Without this branch, the last loads would wait behind the first one's use.
    if (kChunks == 1 || place.has(0)) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if constexpr (kPlainSwiglu) {
          results[c] = make_chunk<kType>(
              [&](int i) { return swiglu<cuda::FastMath>(gates[c].value(i), ups[c].value(i)); });
        } else {
          results[c] = activate_chunk(activation, gates[c], ups[c]);
        }
      }
    }
    writer.write(place, results);
  });
}

}  // namespace

Status vector_activation(const PrologueProblem& problem, const Config& config,
                         const Launch& launch) {
  const VectorParams params(problem, config);
  const Activation& activation = problem.activation;
  const cuda::Grid grid = params.grid(config, launch);
  return with_variant(problem, config, [&]<ng_dtype kType, int kChunks, Scaling kScaling>() {
    if (is_plain_swiglu(activation)) {
      return cuda::launch_kernel<activate_kernel<kType, kChunks, kScaling, true>>(
          grid, launch, params, activation);
    }
    return cuda::launch_kernel<activate_kernel<kType, kChunks, kScaling, false>>(
        grid, launch, params, activation);
  });
}

}  // namespace ng::portable
