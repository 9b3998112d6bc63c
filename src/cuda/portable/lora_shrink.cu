// The LoRA shrink: out[t, j] = x[t, :] . weights[slot, j, :].
//
// A block takes a tile of one adapter's rows and a strip of its weights, through a ring of cp.async
// stages. The weights are the 16-row operand and tokens the 8-column one. Every warp sums the whole
// tile over a quarter of the steps, and the quarters are added in warp order.
//
// From SM90 on, a cluster may split K as well. Its blocks own the tile's groups of four outputs in
// turn; each sends its sums to the owner's inbox, and the owner adds them in block order.
#include <utility>

#include "core/formats.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/lora_operands.cuh"
#include "cuda/portable/lora_walker.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/ldmatrix.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace ng::portable::lora {
namespace {

constexpr int kStages = ShrinkLayout::kStages;

struct Params {
  Schedule schedule;
  int depth;
  int k_each;
  int split_shift;
  int inbox;
  Access weights;
  bool x_in_chunks;
  LoraProblem problem;
};

extern __shared__ __align__(128) char shared[];

__device__ __forceinline__ uint32_t address_of(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void add(float4& sum, const float4& term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

template <ng_dtype kDtype, int kRows, int kColumns>
class TileSum {
 public:
  __device__ __forceinline__ TileSum(const Params& params, const RowOffsets& offsets,
                                     const Item& item)
      : params_(params),
        offsets_(offsets),
        rows_(item.rows),
        first_(item.strip * kColumns),
        columns_(min(kColumns, params.problem.slices * item.rank - first_)),
        weights_(params.problem.weights_of(item.slot, item.head, first_)) {}

  // Leaves each warp's sums over [begin, end) of K in shared memory.
  __device__ __forceinline__ void sum(int begin, int end) const {
    const int depth = params_.depth;
    const int pitch = operand_pitch(depth);
    float sums[kColumns / 16][kRows / 8][4] = {};
    // A stage is used and then refilled. The first turn of the ring only fills it.
    int stage = 0;
#pragma unroll 1
    for (int k = begin - kStages * depth; k < end; k += depth, stage = (stage + 1) % kStages) {
      char* const tiles = shared + stage * (kRows + kColumns) * pitch;
      if (k >= begin) {
        ptx::cp_async_wait<kStages - 1>();
        __syncthreads();
        multiply(sums, tiles, pitch, min(depth, end - k));
        __syncthreads();
      }
      const int next = k + kStages * depth;
      if (next < end) load(tiles, pitch, next, min(depth, end - next));
      ptx::cp_async_commit();
    }

    const int lane = threadIdx.x % 32;
    float* const mine = partials(threadIdx.x / 32, lane % 4 * 2) + lane / 4;
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          mine[(8 * j + e % 2) * kPartialPitch + 16 * i + e / 2 * 8] = sums[i][j][e];
        }
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store() const {
#pragma unroll 1
    for (int group = threadIdx.x; group < groups(); group += kThreads) {
      store_group(group, total_of(group));
    }
  }

  // `turn` counts the cluster's earlier exchanges.
  __device__ __forceinline__ void exchange_and_store(uint32_t barrier, int turn) const {
    const int shift = params_.split_shift;
    const int split = 1 << shift;
    const int rank = blockIdx.x & (split - 1);
    const int owned = (groups() - rank + split - 1) >> shift;
    const int capacity = kRows * kGroupsPerRow >> shift;
    auto* const inbox = reinterpret_cast<float4*>(shared + params_.inbox);

    if (turn > 0) ptx::cluster_sync_relaxed();  // Every owner has emptied its inbox.
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(barrier, owned * split * sizeof(float4));
#pragma unroll 1
    for (int group = threadIdx.x; group < groups(); group += kThreads) {
      const int owner = group & (split - 1);
      const uint32_t place = address_of(inbox + rank * capacity + (group >> shift));
      ptx::st_async(ptx::mapa(place, owner), total_of(group), ptx::mapa(barrier, owner));
    }
    // No peer touches this block's memory once its bytes are in, so it may then exit.
    ptx::mbarrier_wait(barrier, turn % 2);
#pragma unroll 1
    for (int index = threadIdx.x; index < owned; index += kThreads) {
      float4 total = inbox[index];
#pragma unroll
      for (int peer = 1; peer < NG_MAX_CLUSTER; ++peer) {
        if (peer < split) add(total, inbox[peer * capacity + index]);
      }
      store_group((index << shift) + rank, total);
    }
  }

 private:
  static constexpr int kPartialPitch = ShrinkLayout{kRows, kColumns}.partial_pitch();
  static constexpr unsigned kGroupsPerRow = kColumns / 4;

  __device__ __forceinline__ void load(char* tiles, int pitch, int k, int width) const {
    const LoraProblem& problem = params_.problem;
    const Matrix& weights = problem.weights;
    load_weights({tiles, pitch, 0, weights_ + k * weights.col_stride, weights.row_stride,
                  weights.col_stride, columns_, width},
                 params_.weights);
    load_rows(tiles + kColumns * pitch, pitch, problem.x.at<uint16_t>(0, 0, k), offsets_.x,
              problem.x.col_stride, params_.x_in_chunks, rows_, width);
  }

  __device__ __forceinline__ void multiply(float (&sums)[kColumns / 16][kRows / 8][4],
                                           const char* tiles, int pitch, int width) const {
    const int lane = threadIdx.x % 32;
    const char* const weights = tiles + lane % 16 * pitch + lane / 16 * 16;
    // One ldmatrix serves two groups of 8 rows; a tile that has one reads it twice.
    const int row = (lane / 16 * 8 + lane % 8) % kRows;
    const char* const x = tiles + (kColumns + row) * pitch + lane / 8 % 2 * 16;
#pragma unroll(kRows == 8 ? 2 : 1)
    for (int k = threadIdx.x / 32 * kStep; k < width; k += ShrinkLayout::kRound) {
      uint32_t tokens[(kRows + 15) / 16][4];
#pragma unroll
      for (int j = 0; j < (kRows + 15) / 16; ++j) {
        ptx::ldmatrix_x4(tokens[j], x + 16 * j * pitch + 2 * k);
      }
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        if (i > 0 && 16 * i >= columns_) break;
        uint32_t a[4];
        ptx::ldmatrix_x4(a, weights + 16 * i * pitch + 2 * k);
#pragma unroll
        for (int j = 0; j < kRows / 8; ++j) {
          mma<kDtype>(sums[i][j], a, tokens[j / 2][j % 2 * 2], tokens[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ static float* partials(int warp, int row) {
    return reinterpret_cast<float*>(shared) + (warp * kRows + row) * kPartialPitch;
  }

  __device__ __forceinline__ int groups() const { return rows_ * kGroupsPerRow; }

  __device__ __forceinline__ static float4 total_of(int group) {
    const auto part = [&](int warp) {
      return reinterpret_cast<const float4*>(
          partials(warp, group / kGroupsPerRow))[group % kGroupsPerRow];
    };
    float4 total = part(0);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) add(total, part(warp));
    return total;
  }

  __device__ __forceinline__ void store_group(int group, const float4& total) const {
    const Matrix& out = params_.problem.out;
    const int64_t offset = offsets_.out[group / kGroupsPerRow];
    const int column = group % kGroupsPerRow * 4;
    const float values[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (offset < 0 || column + i >= columns_) break;
      out.at<uint16_t>(0, 0, first_ + column + i)[offset] =
          kDtype == NG_BFLOAT16 ? float_to_bf16(values[i]) : float_to_f16(values[i]);
    }
  }

  const Params& params_;
  const RowOffsets& offsets_;
  int rows_;
  int first_;
  int columns_;
  const uint16_t* weights_;
};

template <ng_dtype kDtype, int kRows, int kColumns, int kBlocksPerSm>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void shrink_kernel(
    const __grid_constant__ Params params) {
#if __CUDA_ARCH__ >= 900
  constexpr bool kHasClusters = true;
#else
  constexpr bool kHasClusters = false;
#endif
  __shared__ Walker walker;
  __shared__ RowOffsets offsets;
  __shared__ uint64_t arrivals;
  const LoraProblem& problem = params.problem;
  const int shift = params.split_shift;
  if constexpr (kHasClusters) {
    if (shift > 0) {
      if (threadIdx.x == 0) ptx::mbarrier_init(address_of(&arrivals), 1);
      ptx::fence_mbarrier_init();
      ptx::cluster_sync_relaxed();
    }
  }
  const int begin = min((blockIdx.x & ((1 << shift) - 1)) * params.k_each, problem.depth);
  const int end = min(begin + params.k_each, problem.depth);
  ptx::follow_earlier_grid();

  int turn = 0;
  walker.for_each_item(problem.batch, params.schedule, blockIdx.x >> shift, [&](const Item& item) {
    if (item.strip * kColumns >= problem.slices * item.rank) return;
    if (turn > 0) __syncthreads();
    offsets.set(problem, walker.row_of(problem.batch, params.schedule, item, threadIdx.x));
    __syncthreads();
    const TileSum<kDtype, kRows, kColumns> tile(params, offsets, item);
    tile.sum(begin, end);
    if (shift == 0) {
      tile.store();
    } else if constexpr (kHasClusters) {
      tile.exchange_and_store(address_of(&arrivals), turn);
    }
    ++turn;
  });
}

template <ng_dtype kDtype, size_t kIndex = 0>
Status launch_variant(size_t index, const cuda::Grid& grid, const Launch& launch,
                      const Params& params) {
  if constexpr (kIndex + 1 < kShrinkVariants.size()) {
    if (index != kIndex) return launch_variant<kDtype, kIndex + 1>(index, grid, launch, params);
  }
  constexpr ShrinkVariant kVariant = kShrinkVariants[kIndex];
  return cuda::launch_kernel<
      shrink_kernel<kDtype, kVariant.rows, kVariant.columns, kVariant.blocks_per_sm>>(grid, launch,
                                                                                      params);
}

}  // namespace

Status shrink(const LoraProblem& problem, const Config& config, const Launch& launch) {
  const ShrinkLayout layout = shrink_layout(problem, config);
  const Params params{.schedule = shrink_schedule(problem, layout, launch.target),
                      .depth = layout.depth,
                      .k_each = layout.k_each(),
                      .split_shift = std::countr_zero(static_cast<unsigned>(layout.split)),
                      .inbox = layout.inbox(),
                      .weights = access_to_weights(problem),
                      .x_in_chunks = has_whole_chunks(problem.x),
                      .problem = problem};
  const cuda::Grid grid{params.schedule.teams * layout.split, kThreads, layout.bytes(),
                        layout.split};
  return problem.x.dtype == NG_BFLOAT16
             ? launch_variant<NG_BFLOAT16>(variant_of(layout), grid, launch, params)
             : launch_variant<NG_FLOAT16>(variant_of(layout), grid, launch, params);
}

}  // namespace ng::portable::lora
