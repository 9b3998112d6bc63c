// The skinny kernel: BF16 or FP16 weights times at most 32 tokens, with the least latency. The
// stream loop takes 1.5 µs longer than its reads do, which is much of a router's time.
//
// A cluster takes one tile of weight rows, and its blocks and their warps share out K. Each warp
// copies its chunks into a ring of its own by cp.async and multiplies them by mma.sync, with the
// weights as the 16-row operand, so it waits for no other warp until its sums are done. After one
// block barrier the warps' sums are added. In a cluster they then go to their owner's inbox, whose
// barrier counts the bytes. Both additions have a fixed order.
//
// A call may last only 2 µs, so every address is worked out before the wait for the earlier grid.
#include "core/divisor.hpp"
#include "core/epilogue.hpp"
#include "cuda/common/with_index.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/skinny/plan.hpp"

namespace ng::sm90::skinny {
namespace {

using ptx::shared_at;

struct Params {
  int m;
  int n;
  int rows;
  int k_start;  // 0 or below: the first chunk is the partial one, so that the loop has no tail.
  bool early_weights;
  Layout layout;
  Divisor split;
  Divisor owned_quads;
  Matrix w;
  Matrix x;
  Matrix out;  // Not a whole Epilogue: each further line of the constant cache costs a miss.
  Matrix bias;
};

// The tile of a block, and its place in the cluster.
struct Place {
  int rank;
  int first_row;
  int rows;
};

extern __shared__ __align__(kChunkBytes) uint8_t shared_memory[];

__device__ __forceinline__ uint32_t shared_address(int offset) {
  return ptx::address_of(shared_memory) + offset;
}

// The compiler cannot see through a shuffle. It would otherwise work the value out where it is
// used, after the wait, which cost 0.1 to 0.3 µs on an H200.
template <class T>
__device__ __forceinline__ T pinned(T value) {
  return __shfl_sync(~0U, value, threadIdx.x);
}

template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  const auto address = pinned(__cvta_generic_to_global(pointer));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// The sum of kCount terms from `first` on, as a balanced tree.
template <int kCount, class Term>
__device__ __forceinline__ float tree_sum(const Term& term, int first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return tree_sum<kCount / 2>(term, first) +
           tree_sum<kCount - kCount / 2>(term, first + kCount / 2);
  }
}

// A lane's copies from one operand. One instruction of a warp takes four whole lines. Rows that the
// operand lacks keep whatever the slot held, and spoil only sums that nobody uses. The copies have
// no evict-first hint: it gained nothing on an H200, and ptxas 13.0 can encode it illegally.
template <int kRows>
class Source {
 public:
  __device__ Source(const Matrix& matrix, int first_row, int rows, int col) {
    const int row = threadIdx.x % 32 / 8;
    rows_left_ = pinned(rows - row);
    const uint16_t* first = matrix.at<uint16_t>(0, first_row + row, 0) + col;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) pieces_[i] = pinned(first + 4 * i * matrix.row_stride);
  }

  // `targets` are the lane's in the first two groups of four rows, after which the swizzle repeats.
  __device__ void copy(int cols_on, const uint32_t (&targets)[2], int offset) const {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const uint32_t target = targets[i % 2] + offset + i / 2 * 8 * kChunkBytes;
      if (4 * i < rows_left_) ptx::cp_async_16(target, pieces_[i] + cols_on);
    }
  }

 private:
  const uint16_t* pieces_[kRows / 4];
  int rows_left_;
};

// One warp's part of the product.
template <Design kDesign>
class Warp {
 public:
  __device__ Warp(const Params& params, const Place& place, int warp)
      : Warp(params, place, shared_address(warp * kDesign.slot_bytes()),
             place.rank * params.layout.rank_chunks + warp) {}

  __device__ void load_weights_early() const {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (loads_first(stage)) copy_weights(stage * kStageBytes, stage * kStageCols);
    }
  }

  __device__ void fill_ring(bool with_weights) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (with_weights && loads_first(stage)) copy_weights(stage * kStageBytes, stage * kStageCols);
      if (loads_first(stage)) copy_tokens(stage * kStageBytes, stage * kStageCols);
      ptx::cp_async_commit();
    }
  }

  // Leaves the sums in the warp's first slot.
  __device__ void multiply() const {
    Sums sums = {};
    int stage_offset = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      ptx::cp_async_wait<kStages - 1>();
      __syncwarp();
      multiply_chunk(stage_offset, sums);
      __syncwarp();
      if (chunk + kStages < chunks_) {
        copy_weights(stage_offset, (chunk + kStages) * kStageCols);
        copy_tokens(stage_offset, (chunk + kStages) * kStageCols);
      }
      ptx::cp_async_commit();
      stage_offset = stage_offset == (kStages - 1) * kStageBytes ? 0 : stage_offset + kStageBytes;
    }
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int offset = kDesign.sum_offset(8 * j + e % 2, 16 * i + e / 2 * 8);
          shared_at<float>(first_sum_ + offset) = sums[i][j][e];
        }
      }
    }
  }

 private:
  static constexpr int kStages = kDesign.stages();
  static constexpr int kStageBytes = kDesign.stage_bytes();
  static constexpr int kStageCols = kWarps * kChunkElements;
  static constexpr int kRowTiles = kDesign.rows / 16;
  static constexpr int kTokenTiles = kDesign.tokens / 8;
  using Sums = float[kRowTiles][kTokenTiles][4];

  __device__ Warp(const Params& params, const Place& place, uint32_t slot, int chunk)
      : col_(params.k_start + chunk * kChunkElements + threadIdx.x % 8 * (kPieceBytes / 2)),
        weights_(params.w, place.first_row, place.rows, col_),
        tokens_(params.x, 0, params.m, col_) {
    const int lane = threadIdx.x % 32;
    const int end = min((place.rank + 1) * params.layout.rank_chunks, params.layout.chunks);
    chunks_ = ptx::uniform(ceil_div(end - chunk, kWarps));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      targets_[i] = pinned(slot + piece_offset(lane / 8 + 4 * i, lane % 8));
      token_pieces_[i] = pinned(slot + piece_offset(kDesign.rows + lane % 8, lane / 8 + 4 * i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight_pieces_[i] = pinned(slot + piece_offset(lane % 16, lane / 16 + 2 * i));
    }
    first_sum_ = pinned(slot + kDesign.sum_offset(lane % 4 * 2, lane / 4));
    if (col_ < 0) {  // The first chunk is zero before the start of K.
#pragma unroll
      for (int i = 0; i < (kDesign.rows + kDesign.tokens) / 4; ++i) {
        shared_at<uint4>(targets_[i % 2] + i / 2 * 8 * kChunkBytes) = {};
      }
    }
  }

  __device__ bool loads_first(int stage) const {
    return stage < chunks_ && (stage > 0 || col_ >= 0);
  }

  __device__ void copy_weights(int stage_offset, int cols_on) const {
    weights_.copy(cols_on, targets_, stage_offset);
  }

  __device__ void copy_tokens(int stage_offset, int cols_on) const {
    tokens_.copy(cols_on, targets_, stage_offset + kDesign.rows * kChunkBytes);
  }

  __device__ void multiply_chunk(int stage_offset, Sums& sums) const {
    const auto load = [&](uint32_t(&pairs)[4], uint32_t piece, int rows_on) {
      ptx::ldmatrix_x4(pairs, &shared_at<uint4>(piece + stage_offset + rows_on * kChunkBytes));
    };
    uint32_t b[2][kTokenTiles][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
        if (step % 2 == 0) load(b[step / 2][j], token_pieces_[step / 2], 8 * j);
      }
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        uint32_t a[4];
        load(a, weight_pieces_[step], 16 * i);
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          const uint32_t* pairs = b[step / 2][j] + step % 2 * 2;
          ptx::mma_m16n8k16<kDesign.operand == NG_BFLOAT16>(sums[i][j], a, pairs[0], pairs[1]);
        }
      }
    }
  }

  int col_;  // Of the lane's first pieces.
  Source<kDesign.rows> weights_;
  Source<kDesign.tokens> tokens_;
  int chunks_;  // The warp's, which are every kWarps-th of its block's.
  uint32_t targets_[2];
  uint32_t weight_pieces_[4];
  uint32_t token_pieces_[2];
  uint32_t first_sum_;
};

// From the warps' sums to the output. Elements are numbered token by token, and each block of a
// cluster owns a run of them. A thread's elements all lie in one weight row.
template <Design kDesign>
class Finisher {
 public:
  __device__ Finisher(const Params& params, const Place& place) : params_(params) {
    const Layout& layout = params.layout;
    const int thread = threadIdx.x;
    const int first_quad = place.rank * layout.owned_quads;
    const int all_quads = params.m * kDesign.rows / 4;
    const int quads = max(0, min(layout.owned_quads, all_quads - first_quad));
    const unsigned element = 4 * first_quad + thread;
    const int token = element / kDesign.rows;
    const int row = element % kDesign.rows;
    elements_left_ = pinned(row < place.rows ? 4 * quads - thread : 0);
    col_ = place.first_row + row;
    out_ = pinned(static_cast<uint8_t*>(params.out.data) +
                  params.out.offset(0, token, col_) * out_bytes());
    barrier_ = pinned(shared_address(layout.barrier));
    if (!splits()) {
      terms_ = pinned(shared_address(kDesign.sum_offset(token, row)));
      return;
    }
    const uint32_t inbox = shared_address(layout.inbox());
    terms_ = pinned(inbox + thread / 4 * layout.quad_pitch + thread % 4 * 4);
    sends_ = thread < all_quads;
    const int owner = sends_ ? thread / params.owned_quads : 0;
    const int quad = thread - owner * layout.owned_quads;
    quad_ = pinned(shared_address(
        kDesign.sum_offset(4 * threadIdx.x / kDesign.rows, 4 * threadIdx.x % kDesign.rows)));
    entry_ = pinned(ptx::mapa(inbox + quad * layout.quad_pitch + place.rank * kQuadBytes, owner));
    owners_barrier_ = pinned(ptx::mapa(barrier_, owner));
    if (thread == 0) {
      ptx::mbarrier_init(barrier_, 1);
      ptx::fence_mbarrier_init();
    }
    ptx::cluster_sync_relaxed();
    if (thread == 0) {
      ptx::mbarrier_arrive_expect_tx(barrier_, quads * params.split.value() * kQuadBytes);
    }
  }

  __device__ void load_bias() {
    if (params_.bias.present() && elements_left_ > 0) bias_ = load_float(params_.bias, 0, 0, col_);
  }

  __device__ void finish() {
    if (!splits()) {
      store_each(kDesign.sum_offset(kTokensApart, 0), [&] {
        return tree_sum<kWarps>(
            [&](int warp) { return shared_at<float>(terms_ + warp * kDesign.slot_bytes()); });
      });
      return;
    }
    if (sends_) send_quad();
    // Even a block with nothing to store must stay until its inbox is full.
    ptx::mbarrier_wait(barrier_, 0);
    store_each(kThreads / 4 * params_.layout.quad_pitch, [&] {
      return tree_sum<NG_MAX_CLUSTER>([&](int rank) {
        return rank < params_.split.value() ? shared_at<float>(terms_ + rank * kQuadBytes) : 0;
      });
    });
  }

 private:
  static constexpr int kTokensApart = kThreads / kDesign.rows;
  static_assert(kThreads % kDesign.rows == 0);
  static_assert(kDesign.tokens * kDesign.rows / 4 <= kThreads, "a quad for each thread");

  __device__ bool splits() const { return params_.split.value() > 1; }
  __device__ int out_bytes() const { return params_.out.dtype == NG_FLOAT32 ? 4 : 2; }

  __device__ void send_quad() const {
    float4 parts[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      parts[warp] = shared_at<float4>(quad_ + warp * kDesign.slot_bytes());
    }
    const auto sum = [&](float float4::*member) {
      return tree_sum<kWarps>([&](int warp) { return parts[warp].*member; });
    };
    ptx::st_async(entry_, {sum(&float4::x), sum(&float4::y), sum(&float4::z), sum(&float4::w)},
                  owners_barrier_);
  }

  template <class Sum>
  __device__ void store_each(int terms_apart, const Sum& sum) {
    const Matrix& out = params_.out;
#pragma unroll 1
    for (; elements_left_ > 0; elements_left_ -= kThreads) {
      float value[] = {sum()};
      // The planner sends no alpha here.
      apply_epilogue<QuadFragment>({out, {}, params_.bias}, 1, value, [&](int) { return bias_; });
      if (out.dtype == NG_FLOAT32) {
        *reinterpret_cast<float*>(out_) = value[0];
      } else {
        *reinterpret_cast<uint16_t*>(out_) =
            out.dtype == NG_BFLOAT16 ? float_to_bf16(value[0]) : float_to_f16(value[0]);
      }
      terms_ += terms_apart;
      out_ += kTokensApart * out.row_stride * out_bytes();
    }
  }

  const Params& params_;
  int elements_left_;
  int col_;
  uint8_t* out_;
  float bias_ = 0;
  uint32_t terms_;  // The first of those that add up to the thread's next element.
  uint32_t barrier_;
  bool sends_ = false;
  uint32_t quad_ = 0;
  uint32_t entry_ = 0;
  uint32_t owners_barrier_ = 0;
};

template <size_t kIndex>
__global__ void __launch_bounds__(kThreads, 2)
    skinny_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Design kDesign = kDesigns[kIndex];
  const int block = blockIdx.x;
  const int first_row = block / params.split * params.rows;
  const Place place{block % params.split, first_row, min(params.rows, params.n - first_row)};
  Warp<kDesign> warp(params, place, ptx::uniform(threadIdx.x / 32));
  Finisher<kDesign> finisher(params, place);

  if (params.early_weights) warp.load_weights_early();
  ptx::follow_earlier_grid(successor);
  warp.fill_ring(!params.early_weights);
  finisher.load_bias();
  warp.multiply();
  __syncthreads();
  finisher.finish();
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, size_t design, const Tuning& tuning,
                   const Launch& launch) {
  const Options& options = launch.target.options;
  const Layout layout = layout_of(problem, kDesigns[design], tuning);
  const int64_t blocks = ceil_div(problem.n, tuning.rows) * tuning.split;
  // On an H200, loading early gained where one wave's rings hold all the weights, and else lost 8%.
  const bool all_fit = blocks <= launch.target.device->sm_count &&
                       layout.rank_chunks <= kWarps * kDesigns[design].stages();
  const Params params{
      .m = static_cast<int>(problem.m),
      .n = static_cast<int>(problem.n),
      .rows = tuning.rows,
      .k_start = static_cast<int>(problem.k) - layout.chunks * kChunkElements,
      .early_weights = options.dependent_launch && options.constant_weights && all_fit,
      .layout = layout,
      .split = Divisor(tuning.split),
      .owned_quads = Divisor(layout.owned_quads),
      .w = problem.w.codes,
      .x = problem.x.codes,
      .out = problem.epilogue.out,
      .bias = problem.epilogue.bias,
  };
  const cuda::Grid grid{blocks, kThreads, layout.total, tuning.split};
  return cuda::with_index<kDesigns.size()>(design, [&](auto index) {
    return cuda::launch_kernel<skinny_kernel<index>>(grid, launch, params);
  });
}

}  // namespace ng::sm90::skinny
