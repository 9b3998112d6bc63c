// The pipelined GEMM's loop for many tokens, which is bound by the tensor cores.
//
// A warp widens its weights of a whole stage into registers, and multiplies them by 16 tokens at a
// time, whose products it then adds to its FP32 sums. Those go straight to the output.
//
// A block is persistent. Its warps share one ring, whose copies run on into the next job. Every
// thread arrives on a stage's `full` barrier when its copies have landed, and on `empty` when it
// has read the stage. So warps may drift apart, and one multiplies while another widens or stores.
#include <array>
#include <utility>

#include "cuda/portable/pipelined_fragments.cuh"
#include "cuda/portable/pipelined_loader.cuh"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace ng::portable {
namespace {

// It precedes the stages.
struct Header {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
};
static_assert(sizeof(Header) <= kHeaderBytes);

// A place in the ring.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

template <int kIndex>
class Block {
 public:
  __device__ __forceinline__ Block(const LoopParams& params, uint32_t shared)
      : params_(params), shared_(shared), row_(uniform(threadIdx.x / 32) * kWarpRows) {
    if (threadIdx.x < 2 * kMaxStages) ptx::mbarrier_init(shared + 8 * threadIdx.x, blockDim.x);
    __syncthreads();
  }

  // The first `lead` turns only fill.
  __device__ __forceinline__ void multiply(const Job& job, int lead) {
    constexpr Variant v = kVariant;
    // A warp whose rows the tile lacks only copies.
    const int tokens = uniform(row_ < job.tile.cols ? job.tile.rows : 0);
    const int end = uniform(job.begin + job.depth);
#pragma unroll
    for (auto& sums : sums_) sums = {};
    const bool any_scales = v.fp8() && !v.swapped && params_.any_scales;
    const bool plain = !any_scales && tokens > 16 * kFillBatch;
#pragma unroll 1
    for (int k = uniform(job.begin); k < end;) {
      const bool fills_later = plain && lead == 0 && loader_.is_whole();
      if (!fills_later) {
        if (!loader_.has_more()) load_next_job();
        if (loader_.has_more()) fill<false>();
        if (lead > 0) {
          --lead;
          continue;
        }
      }
      ptx::mbarrier_poll(full(read_), read_.parity);
      if (any_scales || tokens == 0) {
#pragma unroll 1
        for (int slab = 0; tokens > 0 && slab < v.slabs() && k + slab * kSlab < end; ++slab) {
          add<1, v.fp8()>(slab, k, tokens, false);
        }
      } else {
        add<v.slabs(), false>(0, k, tokens, fills_later);
      }
      ptx::mbarrier_arrive(empty(read_));
      read_.advance(params_.stages);
      k += v.depth();
    }
  }

  __device__ __forceinline__ void store(const Job& job) {
    constexpr Variant v = kVariant;
    if constexpr (v.widens()) each_quad([&](int, float4& quad) { quad = quad * params_.deficit; });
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
                            job.tile.col + col);
    const int64_t row = job.tile.row + F::first_token();
    if (writer.whole()) return writer.write_all(row, tokens, [&](auto use) { each_quad(use); });
#pragma unroll 1
    for (int token = 0; token < tokens; token += token % 2 == 0 ? 1 : 7) {
      float4 wanted = {};
      each_quad([&](int each, float4 quad) {
        if (each == token) wanted = quad;
      });
      writer.write_elements(row + token, wanted);
    }
  }

  // The sums are the output's transpose. Two neighbouring lanes trade halves, so that each has four
  // columns of two rows.
  __device__ __forceinline__ void store_swapped(const Job& job) {
    const bool odd = F::lane() % 2 != 0;
    const int row = row_ + F::first_row() + (odd ? 2 : 0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float4 quads[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float left[2];
        float right[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float upper = sums_[group].at(i, j);
          const float lower = sums_[group].at(i + 2, j);
          const float traded = __shfl_xor_sync(~0U, odd ? upper : lower, 1);
          left[j] = odd ? traded : upper;
          right[j] = odd ? lower : traded;
        }
        quads[i] = float4{left[0], left[1], right[0], right[1]} * params_.deficit;
      }
      const int col = 8 * group + F::first_token() / 4 * 4;
      if (col >= job.tile.rows) continue;
      const QuadWriter writer(params_.problem, params_.whole_quads, 0, job.tile.row + col,
                              params_.problem.m);
#pragma unroll 1
      for (int i = 0; i < min(2, job.tile.cols - row); ++i) {
        writer.write(job.tile.col + row + i, quads[0]);
        quads[0] = quads[1];
      }
    }
  }

 private:
  using F = Fragments<kIndex>;
  static constexpr Variant kVariant = variant_at(kIndex);
  static constexpr int kStageBytes = kVariant.stage_bytes();
  static constexpr int kGroups = kVariant.tokens / 8;
  static constexpr int kBatches = ceil_div(kGroups, 2);  // The last may have one group.
  // The copies go before this batch where they can, which gives slower warps time to leave the
  // stage that they overwrite.
  static constexpr int kFillBatch = kBatches / 2;

  __device__ uint32_t full(Cursor at) const {
    return shared_ + offsetof(Header, full) + 8 * at.stage;
  }
  __device__ uint32_t empty(Cursor at) const {
    return shared_ + offsetof(Header, empty) + 8 * at.stage;
  }
  __device__ uint32_t stage(Cursor at) const {
    return shared_ + kHeaderBytes + at.stage * kStageBytes;
  }

  __device__ __forceinline__ void load_next_job() {
    constexpr Variant v = kVariant;
    const Jobs<v.tokens, v.rows> jobs(params_);
    const int64_t item = blockIdx.x + int64_t{loaded_} * gridDim.x;
    if (item >= jobs.count()) return;
    Job job = jobs[item];
    for (int* value : {&job.begin, &job.depth, &job.tile.rows, &job.tile.cols}) {
      *value = uniform(*value);
    }
    loader_ = {params_, job, 0};
    ++loaded_;
  }

  template <bool kPlain>
  __device__ __forceinline__ void fill() {
    ptx::mbarrier_poll(empty(write_), write_.parity ^ 1);
    loader_.template copy<kPlain>(params_, stage(write_));
    ptx::cp_async_mbarrier_arrive_noinc(full(write_));
    write_.advance(params_.stages);
    loader_.advance(params_, 1);
  }

  // Adds some slabs of the stage at `k` under one set of scales. If it `fills`, it starts the
  // copies of a later stage on its way.
  template <int kSlabs, bool kAnyScales>
  __device__ __forceinline__ void add(int first_slab, int k, int tokens, bool fills) {
    constexpr Variant v = kVariant;
    constexpr int kChunks = kSlabs * F::kXChunks;
    const uint32_t source = stage(read_);
    typename F::WCodes w_codes[kSlabs] = {F::read_w(source, row_, first_slab)};
    typename F::Weights weights[kSlabs];
    float w_scales[F::kLaneRows] = {};

    // Each chunk of tokens is read a turn before its products.
    typename F::XCodes x_codes[2][2] = {};
    const auto read_tokens = [&](int turn) {
#pragma unroll
      for (int j = 0; j < 2 && turn / kChunks * 2 + j < kGroups; ++j) {
        x_codes[turn % 2][j] =
            F::read_x(source, turn / kChunks * 16 + 8 * j,
                      first_slab + turn % kChunks / F::kXChunks, turn % F::kXChunks);
      }
    };
    read_tokens(0);
    if constexpr (kSlabs > 1) w_codes[1] = F::read_w(source, row_, 1);
    if constexpr (v.fp8()) {
      F::read_w_scales(params_, kAnyScales, source, row_, first_slab, k + first_slab * kSlab,
                       w_scales);
    }

#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int groups = 2 * batch + 1 < kGroups ? 2 : 1;
      typename F::Sums products[2];
      float x_scales[2][2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        // The branch also keeps ptxas from starting so many products that it has no registers left
        // to read ahead with.
        if (chunk == 0 && batch > 0 && tokens <= 16 * batch) return;
        if (chunk == 0 && batch == kFillBatch && fills) fill<true>();
        const int turn = batch * kChunks + chunk;
        const int slab = chunk / F::kXChunks;
        read_tokens(turn + 1);
#pragma unroll
        for (int j = 0; v.fp8() && chunk == kChunks - 1 && j < groups; ++j) {
          F::read_x_scales(params_, kAnyScales, source, 16 * batch + 8 * j, k, x_scales[j]);
        }
        if (batch == 0 && chunk % F::kXChunks == 0) weights[slab] = F::widen(w_codes[slab]);
        F::multiply(weights[slab], chunk % F::kXChunks, x_codes[turn % 2], products, groups);
      }
#pragma unroll
      for (int j = 0; j < groups; ++j) {
        F::promote(products[j], w_scales, x_scales[j], sums_[2 * batch + j]);
      }
    }
  }

  // Calls `use(token, quad)` for each of this lane's tokens, counted from its first.
  template <class Use>
  __device__ __forceinline__ void each_quad(Use use) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const auto sum = [&](int row) -> float& { return sums_[i / 2].at(row, i % 2); };
      float4 quad{sum(0), sum(1), sum(2), sum(3)};
      use(i / 2 * 8 + i % 2, quad);
      sum(0) = quad.x, sum(1) = quad.y, sum(2) = quad.z, sum(3) = quad.w;
    }
  }

  const LoopParams& params_;
  const uint32_t shared_;
  const int row_;
  StageLoader<kIndex> loader_;
  uint32_t loaded_ = 0;  // The jobs that the loader has begun.
  Cursor read_;
  Cursor write_;
  typename F::Sums sums_[kGroups];
};

template <int kIndex>
__global__ void __launch_bounds__(variant_at(kIndex).rows,
                                  variant_at(kIndex).warps_per_sm / variant_at(kIndex).team_warps())
    tile_loop(const __grid_constant__ LoopParams params) {
  constexpr Variant v = variant_at(kIndex);
  require_instructions<kIndex>();
  Block<kIndex> block(params, shared_start());
  ptx::follow_earlier_grid();
  for (uint32_t turn = 0;; ++turn) {
    const int64_t item = blockIdx.x + int64_t{turn} * gridDim.x;
    const Jobs<v.tokens, v.rows> jobs(params);
    if (item >= jobs.count()) return;
    block.multiply(jobs[item], turn == 0 ? params.stages - 1 : 0);
    // The job is worked out again, since the loop has no registers to keep it in.
    const Job job = Jobs<v.tokens, v.rows>(params)[blockIdx.x + int64_t{uniform(turn)} * gridDim.x];
    if constexpr (v.swapped) {
      block.store_swapped(job);
    } else {
      block.store(job);
    }
  }
}

template <int... kIndices>
constexpr auto launchers(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{&cuda::launch_kernel<tile_loop<kStreamVariants + kIndices>, LoopParams>...};
}

}  // namespace

Status launch_tile_loop(int variant, const cuda::Grid& grid, const LoopParams& params,
                        const Launch& launch) {
  static constexpr auto kLaunchers =
      launchers(std::make_integer_sequence<int, kVariantCount - kStreamVariants>{});
  return kLaunchers[variant - kStreamVariants](grid, launch, params);
}

}  // namespace ng::portable
