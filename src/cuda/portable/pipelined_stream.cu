// The pipelined GEMM's loop for few tokens, which is bound by memory.
//
// A block's warps take turns along K, a stage at a time. Each fills a ring of its own, so none
// waits for another, and it refills a stage as soon as that is in its registers, so the whole ring
// is in flight while it multiplies. At the end the warps' sums are added in order through shared
// memory.
#include "cuda/common/with_index.hpp"
#include "cuda/portable/pipelined_fragments.cuh"
#include "cuda/portable/pipelined_loader.cuh"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::portable {
namespace {

// Waits until no more than `pending` of this thread's groups of copies are unfinished.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_all_but(int pending) {
  if constexpr (kPending < kMaxStages - 1) {
    if (pending > kPending) return wait_for_all_but<kPending + 1>(pending);
  }
  ptx::cp_async_wait<kPending>();
}

template <Variant kVariant>
class Way {
 public:
  __device__ __forceinline__ Way(const LoopParams& params, uint32_t shared)
      : params_(params),
        shared_(shared),
        way_(uniform(threadIdx.x / 32)),
        ring_(shared + way_ * ring_bytes()) {}

  __device__ __forceinline__ void multiply(const Job& job, ptx::Successor successor) {
    StageLoader<kVariant> loader(params_, job, way_);
    ptx::follow_earlier_grid(successor);
#pragma unroll 1
    for (int at = 0; at < ring_bytes(); at += kStageBytes) fill(loader, job, at);

    int at = 0;
#pragma unroll 1
    for (int left = job.depth - way_ * kDepth; left > 0; left -= ways() * kDepth) {
      wait_for_all_but(params_.stages - 1);
      __syncwarp();
      const int k = job.begin + job.depth - left;
      const Stage stage = read(ring_ + at, k);
      __syncwarp();
      fill(loader, job, at);
      add(stage, k, params_.any_scales && left > kSlab);
      at = at + kStageBytes == ring_bytes() ? 0 : at + kStageBytes;
    }
  }

  // A thread adds up four columns of one token.
  __device__ __forceinline__ void store(const Job& job) {
    constexpr int kRowQuads = kVariant.rows / 4;
    static_assert(4 * kVariant.tokens * kVariant.sum_pitch() <= kStageBytes);
#pragma unroll
    for (int i = 0; i < 2 * F::kGroups; ++i) {
      const int token = i / 2 * 8 + F::first_token() + i % 2;
      Run& first = shared_at<Run>(ring_ + 4 * (token * kVariant.sum_pitch() + F::first_row()));
      Run run;
#pragma unroll
      for (int row = 0; row < F::kLaneRows; ++row) run.sums[row] = sums_[i / 2].at(row, i % 2);
      first = run;
    }
    const int col = threadIdx.x % kRowQuads * 4;
    const QuadWriter writer(params_.problem, params_.whole_quads, job.tile.group,
                            job.tile.col + col, params_.problem.n);
    __syncthreads();

    const int tokens = col < job.tile.cols ? job.tile.rows : 0;
#pragma unroll 1
    for (int token = threadIdx.x / kRowQuads; token < tokens; token += blockDim.x / kRowQuads) {
      const uint32_t first = shared_ + 4 * (token * kVariant.sum_pitch() + col);
      float4 quad = shared_at<float4>(first);
#pragma unroll 4
      for (int way = 1; way < ways(); ++way) {
        quad = quad + shared_at<float4>(first + way * ring_bytes());
      }
      if constexpr (kVariant.widens()) quad = quad * params_.deficit;
      if (params_.parts == nullptr) {
        writer.write(job.tile.row + token, quad);
      } else {
        part_quad(params_, job, col)[token * (part_pitch(params_.problem) / 4)] = quad;
      }
    }
  }

 private:
  using F = Fragments<kVariant>;
  static constexpr int kStageBytes = kVariant.stage_bytes();
  static constexpr int kDepth = kVariant.depth();
  static constexpr int kSlabs = kVariant.slabs();

  struct Stage {
    typename F::WCodes w[kSlabs];
    typename F::XCodes x[kSlabs][F::kXChunks][F::kGroups];
    float w_scales[kSlabs][F::kLaneRows];
    float x_scales[F::kGroups][2];
  };

  struct alignas(4 * F::kLaneRows) Run {
    float sums[F::kLaneRows];
  };

  __device__ static int ways() { return blockDim.x / 32; }
  __device__ int ring_bytes() const { return params_.stages * kStageBytes; }

  __device__ __forceinline__ void fill(StageLoader<kVariant>& loader, const Job& job,
                                       int at) const {
    if (loader.has_more()) {
      loader.template copy<false>(params_, job.tile, ring_ + at);
      loader.advance(params_, ways());
    }
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ Stage read(uint32_t source, int k) const {
    Stage stage = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      stage.w[slab] = F::read_w(source, 0, slab);
#pragma unroll
      for (int i = 0; i < F::kXChunks * F::kGroups; ++i) {
        stage.x[slab][i / F::kGroups][i % F::kGroups] =
            F::read_x(source, i % F::kGroups * 8, slab, i / F::kGroups);
      }
    }
    const auto read_scales = [&](bool any) {
#pragma unroll
      for (int slab = 0; slab < kSlabs && kVariant.fp8(); ++slab) {
        F::read_w_scales(params_, any, source, 0, slab, k + slab * kSlab, stage.w_scales[slab]);
      }
#pragma unroll
      for (int j = 0; j < F::kGroups; ++j) {
        F::read_x_scales(params_, any, source, 8 * j, k, stage.x_scales[j]);
      }
    };
    if constexpr (kVariant.scales_tokens()) {
      kVariant.fp8() && params_.any_scales ? read_scales(true) : read_scales(false);
    }
    return stage;
  }

  // With `by_slab`, the second slab has scales of its own.
  __device__ __forceinline__ void add(Stage stage, int k, bool by_slab) {
    typename F::Sums products[F::kGroups];
    const auto promote = [&](const float(&w_scales)[F::kLaneRows]) {
#pragma unroll
      for (int j = 0; j < F::kGroups; ++j) {
        F::promote(products[j], w_scales, stage.x_scales[j], sums_[j]);
        products[j] = {};
      }
    };
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kVariant.fp8() && slab > 0 && by_slab) {
        promote(stage.w_scales[0]);
#pragma unroll
        for (int i = 0; i < F::kLaneRows; ++i) stage.w_scales[0][i] = stage.w_scales[slab][i];
      }
      const auto weights = F::widen(params_, stage.w[slab], k + slab * kSlab);
#pragma unroll
      for (int i = 0; i < F::kXChunks; ++i) {
        F::multiply(weights, i, stage.x[slab][i], products);
        if constexpr (kVariant.blocks()) promote(weights.block_scales[i]);
      }
    }
    if constexpr (!kVariant.blocks()) promote(stage.w_scales[0]);
  }

  const LoopParams& params_;
  const uint32_t shared_;
  const int way_;
  const uint32_t ring_;
  typename F::Sums sums_[F::kGroups];
};

template <int kIndex>
__global__ void __launch_bounds__(32 * variant_at(kIndex).warps_per_sm, 1)
    stream_loop(const __grid_constant__ LoopParams params, const ptx::Successor successor) {
  constexpr Variant kVariant = variant_at(kIndex);
  require_instructions<kVariant>();
  // Without a list of tiles, a block finds its addresses before it waits.
  if (params.list.size != nullptr) ptx::follow_earlier_grid(successor);
  const Jobs<kVariant.tokens, kVariant.rows> jobs(params);
  for (int64_t item = blockIdx.x; item < jobs.count(); item += gridDim.x) {
    const Job job = jobs[item];
    Way<kVariant> way(params, shared_start());
    way.multiply(job, successor);
    way.store(job);
    __syncthreads();
  }
}

}  // namespace

Status launch_stream_loop(int variant, const cuda::Grid& grid, const LoopParams& params,
                          const Launch& launch) {
  return cuda::with_index<kStreamVariants>(variant, [&](auto index) {
    return cuda::launch_kernel<stream_loop<index>>(grid, launch, params);
  });
}

}  // namespace ng::portable
