// The pipelined GEMM's loop for many tokens, which is bound by the tensor cores.
//
// A warp widens its weights of a whole stage into registers, and multiplies them by 16 tokens at a
// time, whose products it then adds to its FP32 sums. Those go straight to the output.
//
// A block is persistent. Its warps share one ring, whose copies run on into the next job. Every
// thread arrives on a stage's `full` barrier when its copies have landed, and on `empty` when it
// has read the stage. So warps may drift apart, and one multiplies while another widens or stores.
//
// In a balanced product a job may be a piece of a tile. A warp then hands its sums to the same warp
// of a later block through scratch, and raises a flag for which that one waits.
#include "cuda/common/with_index.hpp"
#include "cuda/portable/pipelined_fragments.cuh"
#include "cuda/portable/pipelined_loader.cuh"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/waits.cuh"

namespace ng::portable {
namespace {

// It precedes the stages.
template <int kWarps>
struct Header {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  // The jobs whose copies a warp has begun. The loop has no registers to keep them in.
  Job jobs[kWarps][kMaxStages];
};

// A place in the ring.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

template <Variant kVariant>
class Block {
 public:
  __device__ __forceinline__ Block(const LoopParams& params, uint32_t shared)
      : params_(params), shared_(shared), row_(uniform(threadIdx.x / 32) * kWarpRows) {
    if (threadIdx.x < 2 * kMaxStages) ptx::mbarrier_init(shared + 8 * threadIdx.x, blockDim.x);
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    load_next_job();
    // The copies are at least a stage ahead, so they have begun the next job if there is one.
    for (uint32_t turn = 0; turn < loaded_; ++turn) {
      multiply(job_of(turn), turn == 0 ? params_.stages - 1 : 0);
      finish(job_of(turn));
    }
  }

 private:
  using F = Fragments<kVariant>;
  static constexpr int kWarps = kVariant.team_warps();
  static constexpr int kBatches = kVariant.tokens / 16;
  // The copies go before this batch where they can, which gives slower warps time to leave the
  // stage that they overwrite.
  static constexpr int kFillBatch = kBatches / 2;
  static_assert(sizeof(Header<kWarps>) <= kVariant.header_bytes());

  // The first `lead` turns only fill.
  __device__ __forceinline__ void multiply(const Job& job, int lead) {
    // A warp whose rows the tile lacks only copies.
    const int tokens = uniform(row_ < job.tile.cols ? job.tile.rows : 0);
#pragma unroll
    for (auto& sums : sums_) sums = {};
    const bool any_scales = kVariant.fp8() && !kVariant.swapped && params_.any_scales;
    const bool plain = !any_scales && tokens > 16 * kFillBatch;
#pragma unroll 1
    for (int left = uniform(job.depth); left > 0;) {
      if (!loader_.has_more()) load_next_job();
      const int whole = plain && lead == 0 ? whole_stages() : 0;
      if (whole == 0 && loader_.has_more()) fill<false>();
      if (lead > 0) {
        --lead;
      } else if (any_scales || tokens == 0) {
        ptx::mbarrier_poll(full(read_), read_.parity);
#pragma unroll 1
        for (int slab = 0; tokens > 0 && slab < kVariant.slabs() && slab * kSlab < left; ++slab) {
          add<1, kVariant.fp8()>(slab, job.begin + job.depth - left, tokens, false);
        }
        leave_stage(left);
      } else {
        // Nothing needs deciding while the copies stay within a job.
        const int stop = max(left - whole * kVariant.depth(), 0);
#pragma unroll 1
        do {
          ptx::mbarrier_poll(full(read_), read_.parity);
          add<kVariant.slabs(), false>(0, kVariant.blocks() ? job.begin + job.depth - left : 0,
                                       tokens, whole > 0);
          leave_stage(left);
        } while (left > stop);
      }
    }
  }

  __device__ __forceinline__ void leave_stage(int& left) {
    ptx::mbarrier_arrive(empty(read_));
    read_.advance(params_.stages);
    left -= kVariant.depth();
  }

  __device__ __forceinline__ void finish(const Job& job) {
    if constexpr (kVariant.widens())
      each_quad([&](int, float4& quad) { quad = quad * params_.deficit; });
    if (params_.flags != nullptr) {
      if (uniform(job.later) > 0) return hand_over();
#pragma unroll 1
      for (int back = uniform(job.part); back > 0; --back) {  // The first piece is ready first.
        take_over(blockIdx.x - back, uniform(job.tile.rows));
      }
    }
    if constexpr (kVariant.swapped) {
      store_swapped(job);
    } else {
      store(job);
    }
  }

  __device__ int warp_of(int block) const { return block * kWarps + row_ / kWarpRows; }
  __device__ float4* handed(int block) const {
    return params_.handed + warp_of(block) * (2 * F::kGroups * 32) + F::lane();
  }

  __device__ __forceinline__ void hand_over() {
    float4* target = handed(blockIdx.x);
    each_quad([&](int, float4 quad) {
      __stcg(target, quad);
      target += 32;
    });
    __syncwarp();
    if (F::lane() == 0) ptx::st_release(params_.flags + warp_of(blockIdx.x), 1);
  }

  __device__ __forceinline__ void take_over(int block, int tokens) {
    ptx::await_flag(params_.flags + warp_of(block));
    const float4* const source = handed(block);
#pragma unroll
    for (int i = 0; i < 2 * F::kGroups; ++i) {
      // The branch keeps ptxas from starting more loads than it has registers for.
      if (i % 16 == 0 && tokens <= 4 * i) return;
      use_quad(i, [&](int, float4& quad) { quad = quad + __ldcg(source + 32 * i); });
    }
  }

  __device__ __forceinline__ void store(const Job& job) {
    const int col = row_ + F::first_row();
    const int tokens = job.tile.rows - F::first_token();
    if (col >= job.tile.cols || tokens <= 0) return;
    if (params_.parts != nullptr) {
      const int64_t pitch = part_pitch(params_.problem) / 4;
      float4* const first = part_quad(params_, job, col) + F::first_token() * pitch;
      each_quad([&](int token, float4 quad) {
        if (token < tokens) first[token * pitch] = quad;
      });
      return;
    }
    const QuadWriter writer(params_.problem, params_.whole_quads, job.tile.group,
                            job.tile.col + col, params_.problem.n);
    float quads[8 * F::kGroups];
#pragma unroll
    for (int i = 0; i < 8 * F::kGroups; ++i) quads[i] = sums_[i / 8].at(i % 4, i / 4 % 2);
    writer.write(job.tile.row + F::first_token(), tokens, quads);
  }

  // The sums are the output's transpose, so a lane has four columns of four rows in each batch.
  __device__ __forceinline__ void store_swapped(const Job& job) {
    const int row = row_ + F::first_row();
    const int rows = min(job.tile.cols - row, F::kLaneRows);
#pragma unroll 1
    for (int batch = 0; 16 * batch < job.tile.rows; ++batch) {
      float quads[4 * F::kLaneRows] = {};
#pragma unroll
      for (int each = 0; each < kBatches; ++each) {
        if (each != batch) continue;
#pragma unroll
        for (int i = 0; i < 4 * F::kLaneRows; ++i) {
          quads[i] = sums_[2 * each + i / 2 % 2].at(i / 4, i % 2);
        }
      }
      const int col = 16 * batch + F::first_token();
      if (col >= job.tile.rows || rows <= 0) continue;
      const QuadWriter writer(params_.problem, params_.whole_quads, 0, job.tile.row + col,
                              params_.problem.m);
      writer.write(job.tile.col + row, rows, quads);
    }
  }

  __device__ uint32_t full(Cursor at) const {
    return shared_ + offsetof(Header<kWarps>, full) + 8 * at.stage;
  }
  __device__ uint32_t empty(Cursor at) const {
    return shared_ + offsetof(Header<kWarps>, empty) + 8 * at.stage;
  }
  __device__ uint32_t stage(Cursor at) const {
    return shared_ + kVariant.header_bytes() + at.stage * kVariant.stage_bytes();
  }
  // nvcc 13.0 never finishes if this goes through a pointer to the header.
  __device__ Job& job_of(uint32_t turn) const {
    const uint32_t slot = row_ / kWarpRows * kMaxStages + turn % kMaxStages;
    return shared_at<Job>(shared_ + offsetof(Header<kWarps>, jobs) + slot * sizeof(Job));
  }

  __device__ __forceinline__ void load_next_job() {
    Job job = Jobs<kVariant.tokens, kVariant.rows>(params_).at_turn(loaded_, kVariant.depth());
    for (int* value : {&job.begin, &job.depth, &job.tile.rows, &job.tile.cols}) {
      *value = uniform(*value);
    }
    if (job.depth == 0) return;
    __syncwarp();
    if (F::lane() == 0) job_of(loaded_) = job;
    __syncwarp();
    loader_ = {params_, job, 0};
    ++loaded_;
  }

  // How many of the loader's next stages have all of their rows and their depth.
  __device__ int whole_stages() const {
    const OutputTile& tile = job_of(loaded_ - 1).tile;
    return uniform(tile.rows == kVariant.tokens && tile.cols == kVariant.rows)
               ? loader_.deep_stages()
               : 0;
  }

  template <bool kPlain>
  __device__ __forceinline__ void fill() {
    ptx::mbarrier_poll(empty(write_), write_.parity ^ 1);
    loader_.template copy<kPlain>(params_, job_of(loaded_ - 1).tile, stage(write_));
    ptx::cp_async_mbarrier_arrive_noinc(full(write_));
    write_.advance(params_.stages);
    loader_.advance(params_, 1);
  }

  // Adds some slabs of a stage under one set of scales, or each block under its own. Only that and
  // kAnyScales need the stage's `k`. If it `fills`, it starts the copies of a later stage on its
  // way.
  template <int kSlabs, bool kAnyScales>
  __device__ __forceinline__ void add(int first_slab, int k, int tokens, bool fills) {
    constexpr int kChunks = kSlabs * F::kXChunks;
    const uint32_t source = stage(read_);
    typename F::WCodes w_codes[kSlabs] = {F::read_w(source, row_, first_slab)};
    typename F::Weights weights[kSlabs];
    float w_scales[F::kLaneRows] = {};
    float x_scales[F::kLaneTokens] = {};

    // Each chunk of tokens is read a turn before its products.
    typename F::XCodes x_codes[2][2] = {};
    const auto read_tokens = [&](int turn) {
#pragma unroll
      for (int j = 0; j < 2 && turn / kChunks < kBatches; ++j) {
        x_codes[turn % 2][j] =
            F::read_x(source, turn / kChunks * 16 + 8 * j,
                      first_slab + turn % kChunks / F::kXChunks, turn % F::kXChunks);
      }
    };
    read_tokens(0);
    if constexpr (kSlabs > 1) w_codes[1] = F::read_w(source, row_, 1);
    if constexpr (kVariant.fp8()) {
      F::read_w_scales(params_, kAnyScales, source, row_, first_slab, k + first_slab * kSlab,
                       w_scales);
    }

#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      typename F::Sums products[2];
      const auto promote = [&](const float(&scales)[F::kLaneRows]) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          F::promote(products[j], scales, x_scales + 2 * j, sums_[2 * batch + j]);
          products[j] = {};
        }
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        // The branch also keeps ptxas from starting so many products that it has no registers left
        // to read ahead with.
        if (chunk == 0 && batch > 0 && tokens <= 16 * batch) return;
        if (chunk == 0 && batch == kFillBatch && fills) fill<true>();
        const int turn = batch * kChunks + chunk;
        const int slab = chunk / F::kXChunks;
        read_tokens(turn + 1);
        if (kVariant.scales_tokens() && chunk == (kVariant.blocks() ? 0 : kChunks / 2)) {
          F::read_x_scales(params_, kAnyScales, source, 16 * batch, k, x_scales);
        }
        if (batch == 0 && chunk % F::kXChunks == 0) {
          weights[slab] = F::widen(params_, w_codes[slab], k + (first_slab + slab) * kSlab);
        }
        F::multiply(weights[slab], chunk % F::kXChunks, x_codes[turn % 2], products);
        if constexpr (kVariant.blocks()) promote(weights[slab].block_scales[chunk % F::kXChunks]);
      }
      if constexpr (!kVariant.blocks()) promote(w_scales);
    }
  }

  // Calls `use(token, quad)` for each of this lane's tokens, counted from its first.
  template <class Use>
  __device__ __forceinline__ void each_quad(Use use) {
#pragma unroll
    for (int i = 0; i < 2 * F::kGroups; ++i) use_quad(i, use);
  }

  template <class Use>
  __device__ __forceinline__ void use_quad(int i, Use use) {
    const auto sum = [&](int row) -> float& { return sums_[i / 2].at(row, i % 2); };
    float4 quad{sum(0), sum(1), sum(2), sum(3)};
    use(QuadFragment::token(4 * i), quad);
    sum(0) = quad.x, sum(1) = quad.y, sum(2) = quad.z, sum(3) = quad.w;
  }

  const LoopParams& params_;
  const uint32_t shared_;
  const int row_;
  StageLoader<kVariant> loader_;
  uint32_t loaded_ = 0;  // The jobs that the loader has begun.
  Cursor read_;
  Cursor write_;
  typename F::Sums sums_[F::kGroups];
};

template <int kIndex>
__global__ void __launch_bounds__(variant_at(kIndex).rows,
                                  variant_at(kIndex).warps_per_sm / variant_at(kIndex).team_warps())
    tile_loop(const __grid_constant__ LoopParams params, const ptx::Successor successor) {
  require_instructions<variant_at(kIndex)>();
  Block<variant_at(kIndex)> block(params, shared_start());
  ptx::follow_earlier_grid(successor);
  block.run();
}

}  // namespace

Status launch_tile_loop(int variant, const cuda::Grid& grid, const LoopParams& params,
                        const Launch& launch) {
  return cuda::with_index<kVariantCount, kStreamVariants>(variant, [&](auto index) {
    return cuda::launch_kernel<tile_loop<index>>(grid, launch, params);
  });
}

}  // namespace ng::portable
