// The LoRA shrink: out[t, j] = x[t, :] . weights[slot, j, :].
//
// A block takes a tile of one adapter's rows and a strip of its weights, through a ring of cp.async
// stages. The weights are the 16-row operand and tokens the 8-column one. Every warp sums the whole
// tile over a quarter of the steps, and the quarters are added in warp order.
//
// From SM90 on, a cluster may split K as well. Its blocks own the tile's groups of four outputs in
// turn; each sends its sums to the owner's inbox, and the owner adds them in block order.
#include <bit>

#include "cuda/common/epilogue.cuh"
#include "cuda/common/with_index.hpp"
#include "cuda/launch.cuh"
#include "cuda/lora/operands.cuh"
#include "cuda/lora/walker.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable::lora {
namespace {

constexpr int kRound = ShrinkLayout::kRound;

struct Params {
  Schedule schedule;
  int k_each;
  int split_shift;
  int inbox;
  Access weights;
  bool x_in_chunks;
  bool out_in_groups;  // Whether four outputs are an aligned word of 8 bytes.
  LoraProblem problem;
};

template <ng_dtype kDtype, size_t kIndex>
class TileSum {
 public:
  // The block sums over [begin, end) of K.
  __device__ __forceinline__ TileSum(const Params& params, const Rows& rows, const Item& item,
                                     int begin, int end)
      : params_(params),
        starts_(rows),
        rows_(item.rows),
        first_(item.strip * kColumns),
        columns_(min(kColumns, params.problem.slices * item.rank - first_)),
        begin_(begin),
        length_(end - begin),
        weights_(params.problem.weights_of(item.slot, item.head, first_)) {
    const int first = threadIdx.x / 8;
    const int k = begin + threadIdx.x % 8 * kChunk;
#pragma unroll
    for (int i = 0; i < kOfWeights; ++i) {
      const unsigned row = first + i * kApart;
      present_[i] = row < columns_;
      sources_[i] = weights_ + row * params.problem.weights.row_stride + k;
    }
#pragma unroll
    for (int i = 0; i < kOfX; ++i) {
      const uint16_t* const start = rows.x[first + i * kApart];
      present_[kOfWeights + i] = start != nullptr;
      sources_[kOfWeights + i] = start + k;
    }
  }

  // Fills these stages of the ring for the first time.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void fill() const {
#pragma unroll(kVariant.in_chunks&& kRows == 8 ? kStages : 1)
    for (int stage = kFirst; stage < kEnd; ++stage) {
      if (stage * kDepth < length_) load(stage, stage * kDepth);
      ptx::cp_async_commit();
    }
  }

  // Leaves each warp's sums in shared memory.
  __device__ __forceinline__ void sum() const {
    Sums sums = {};
    int stage = 0;
#pragma unroll 1
    for (int k = 0; k < length_; k += kDepth) {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();  // This stage has landed, and all warps are done with the one before.
      const int next = k + (kStages - 1) * kDepth;
      if (k > 0) {
        if (next < length_) load((stage == 0 ? kStages : stage) - 1, next);
        ptx::cp_async_commit();
      }
      multiply(sums, shared + stage * kStageBytes, length_ - k);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    __syncthreads();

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
        if (peer < split) total = total + inbox[peer * capacity + index];
      }
      store_group((index << shift) + rank, total);
    }
  }

 private:
  static constexpr ShrinkVariant kVariant = kShrinkVariants[kIndex];
  static constexpr int kRows = kVariant.rows;
  static constexpr int kColumns = kVariant.columns;
  static constexpr int kDepth = kVariant.depth;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kPitch = operand_pitch(kDepth);
  static constexpr int kStageBytes = kVariant.stage_bytes();
  static constexpr int kPartialPitch = kVariant.partial_pitch();
  static constexpr unsigned kGroupsPerRow = kColumns / 4;

  // Eight threads copy a round of one row, and a thread has these many rows of each operand.
  static constexpr int kApart = kThreads / 8;
  static constexpr int kOfWeights = kColumns / kApart;
  static constexpr int kOfX = ceil_div(kRows, kApart);
  static_assert(kRound == 8 * kChunk && kColumns % kApart == 0);

  using Sums = float[kColumns / 16][kRows / 8][4];

  // `k` counts from the block's first.
  __device__ __forceinline__ void load(int stage, int k) const {
    const int width = min(kDepth, length_ - k);
    const int tiles = stage * kStageBytes;
    if constexpr (kVariant.in_chunks) {
      copy_chunks(address_of(shared) + tiles, k, width);
    } else {
      const LoraProblem& problem = params_.problem;
      load_rows(tiles + kColumns * kPitch, kPitch, starts_.x, begin_ + k, problem.x.col_stride,
                params_.x_in_chunks, rows_, width);
      constexpr int kPieces = kColumns * kDepth / (2 * kChunk);
      load_weights<kPieces / kThreads>(
          {tiles, kPitch, 0, weights_ + (begin_ + k) * problem.weights.col_stride,
           problem.weights.row_stride, problem.weights.col_stride, columns_, width},
          params_.weights);
    }
  }

  __device__ __forceinline__ void copy_chunks(uint32_t tiles, int k, int width) const {
    const int within = threadIdx.x % 8 * kChunk;
    const uint32_t place = tiles + threadIdx.x / 8 * kPitch + 2 * within;
    if (width == kDepth) {
#pragma unroll
      for (int i = 0; i < kOfWeights + kOfX; ++i) {
        if (!present_[i]) continue;
#pragma unroll
        for (int done = 0; done < kDepth; done += kRound) {
          ptx::cp_async_16(place + i * kApart * kPitch + 2 * done, sources_[i] + k + done);
        }
      }
      return;
    }
    // The last step may have one chunk of K, and then gets one of zeros.
#pragma unroll 1
    for (int done = 0; done + within / kStep * kStep < width; done += kRound) {
      const bool zeros = done + within >= width;
#pragma unroll
      for (int i = 0; i < kOfWeights + kOfX; ++i) {
        if (!present_[i]) continue;
        ptx::cp_async_16_or_zeros(place + i * kApart * kPitch + 2 * done,
                                  sources_[i] + (k + done - (zeros ? kChunk : 0)), zeros);
      }
    }
  }

  __device__ __forceinline__ void multiply(Sums& sums, const char* tiles, int width) const {
    const int lane = threadIdx.x % 32;
    const int first = threadIdx.x / 32 * kStep;
    const char* const weights = tiles + lane % 16 * kPitch + lane / 16 * 16 + 2 * first;
    // One ldmatrix serves two groups of 8 rows; a tile that has one reads it twice.
    const int row = (lane / 16 * 8 + lane % 8) % kRows;
    const char* const x = tiles + (kColumns + row) * kPitch + lane / 8 % 2 * 16 + 2 * first;
    const auto step = [&](int k, int columns) {
      uint32_t tokens[(kRows + 15) / 16][4];
#pragma unroll
      for (int j = 0; j < (kRows + 15) / 16; ++j) {
        ptx::ldmatrix_x4(tokens[j], x + 16 * j * kPitch + 2 * k);
      }
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        if (i > 0 && 16 * i >= columns) break;
        uint32_t a[4];
        ptx::ldmatrix_x4(a, weights + 16 * i * kPitch + 2 * k);
#pragma unroll
        for (int j = 0; j < kRows / 8; ++j) {
          ptx::mma_m16n8k16<kDtype == NG_BFLOAT16>(sums[i][j], a, tokens[j / 2][j % 2 * 2],
                                                   tokens[j / 2][j % 2 * 2 + 1]);
        }
      }
    };
    if (width >= kDepth && columns_ > kColumns - 16) {
#pragma unroll
      for (int k = 0; k < kDepth; k += kRound) step(k, kColumns);
    } else {
#pragma unroll 1
      for (int k = 0; first + k < min(width, kDepth); k += kRound) step(k, columns_);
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
    for (int warp = 1; warp < kWarps; ++warp) total = total + part(warp);
    return total;
  }

  __device__ __forceinline__ void store_group(int group, const float4& total) const {
    uint16_t* const start = starts_.out[group / kGroupsPerRow];
    const int column = group % kGroupsPerRow * 4;
    if (start == nullptr) return;
    const uint2 words = round_quad<kDtype>(total);
    if (params_.out_in_groups && column + 4 <= columns_) {
      __stwb(reinterpret_cast<uint2*>(start + first_ + column), words);
      return;
    }
    const uint64_t values = words.x | uint64_t{words.y} << 32;
#pragma unroll 1
    for (int i = 0; i < min(4, columns_ - column); ++i) {
      start[(first_ + column + i) * params_.problem.out.col_stride] = values >> 16 * i;
    }
  }

  const Params& params_;
  const Rows& starts_;
  int rows_;
  int first_;
  int columns_;
  int begin_;
  int length_;
  const uint16_t* weights_;
  const uint16_t* sources_[kOfWeights + kOfX];
  bool present_[kOfWeights + kOfX];
};

template <ng_dtype kDtype, size_t kIndex>
__global__ __launch_bounds__(kThreads, kShrinkVariants[kIndex].blocks_per_sm) void shrink_kernel(
    const __grid_constant__ Params params, const ptx::Successor successor) {
#if __CUDA_ARCH__ >= 900
  constexpr bool kHasClusters = true;
#else
  constexpr bool kHasClusters = false;
#endif
  constexpr ShrinkVariant kVariant = kShrinkVariants[kIndex];
  __shared__ Walker<false>::Shared walked;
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

  int turn = 0;
  Walker<false> walker(walked, problem, params.schedule, successor);
  walker.for_each_item(blockIdx.x >> shift, [&](const Item& item) {
    if (item.strip * kVariant.columns >= problem.slices * item.rank) return;
    const TileSum<kDtype, kIndex> tile(params, walked.rows, item, begin, end);
    walker.follow();
    // Loads return in order, so the indices must not queue behind the whole ring.
    constexpr int kAhead = kVariant.in_chunks && kVariant.rows == 8 ? 1 : kVariant.stages;
    tile.template fill<0, kAhead>();
    const auto indices = walker.read_again();
    tile.template fill<kAhead, kVariant.stages>();
    if (!walker.confirm(item, indices)) return;
    tile.sum();
    if (shift == 0) {
      tile.store();
    } else if constexpr (kHasClusters) {
      tile.exchange_and_store(address_of(&arrivals), turn);
    }
    ++turn;
  });
}

}  // namespace

Status shrink(const LoraProblem& problem, const Config& config, const Launch& launch) {
  const int variant = variant_of(problem, config);
  const ShrinkLayout layout{kShrinkVariants.at(variant), config.values[3], problem.depth};
  const Params params{.schedule = shrink_schedule(problem, layout, launch.target),
                      .k_each = layout.k_each(),
                      .split_shift = std::countr_zero(static_cast<unsigned>(layout.split)),
                      .inbox = layout.inbox(),
                      .weights = access_to_weights(problem),
                      .x_in_chunks = is_aligned_by(problem.x, kChunk),
                      .out_in_groups = is_aligned_by(problem.out, 4),
                      .problem = problem};
  const cuda::Grid grid{params.schedule.teams * layout.split, kThreads, layout.bytes(),
                        layout.split};
  return cuda::with_index<kShrinkVariants.size()>(variant, [&](auto index) {
    return problem.x.dtype == NG_BFLOAT16
               ? cuda::launch_kernel<shrink_kernel<NG_BFLOAT16, index>>(grid, launch, params)
               : cuda::launch_kernel<shrink_kernel<NG_FLOAT16, index>>(grid, launch, params);
  });
}

}  // namespace ng::portable::lora
