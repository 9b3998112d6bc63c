// The NVFP4 stream loop, for few tokens: out^T = w * x^T on mma.sync.
//
// Widening the weights takes about as long as reading them, so the loop is built to issue few
// instructions. A lane takes one block of 16 elements from each of eight rows, and pairs elements r
// and r + 4 of a word, which need no shuffle. Both operands come from registers, so the tokens are
// paired in the same way.
//
// Two warps fill one ring, with weights and with tokens. The others each take 64 rows of one span.
#include <utility>

#include "core/epilogue.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/w4_widen.hpp"
#include "cuda/sm90/w4_stream/plan.hpp"
#include "cuda/sm90/w4_stream/sums.cuh"

namespace ng::sm90::nvfp4 {
namespace {

using Slot = Position<kStageBarriers>;
static_assert(kStageBarriers + kMaxSlots * kPairBytes <= kStreamRing);

template <StreamDesign kDesign>
class Consumer {
 public:
  __device__ Consumer(const StreamParams& params, const Share& share, int warp)
      : params_(params), share_(share), team_(warp / kSpans >> params.tuning.slab_shift()) {
    const int span = warp % kSpans;
    const int quad = lane_index() / 4;
    const int block = lane_index() % 4;
    const int row = (warp / kSpans & params.tuning.slab_shift()) * kSlab + quad_row(quad);
    const uint32_t barriers = shared_address(kStageBarriers);
    const uint32_t ring = shared_address(kStreamRing) - stage_of(barriers);
    kept_[kBarriersEnd] = barriers + params.tuning.stages * kPairBytes;
    kept_[kCodes] = ring + kTokenBytes + swizzled_offset(row, 32 * span + 8 * block);
    kept_[kScales] = ring + kTokenBytes + params.tuning.rows * kStageRowBytes +
                     scale_word_offset(share.col, row, span);
    kept_[kScaleBytes] = 0x40 + 0x11 * block;
    kept_[kStagesInK] = (params.w.scale_cols - 4 * span - block + kStageScales - 1) / kStageScales;
    if constexpr (kPacked) {
      kept_[kTokenWords] = ring + swizzled_offset(quad, 32 * span + 8 * block);
      kept_[kTokenRest] = ring + kSpanBytes + scale_word_offset(share.token, quad, span) + block;
    } else {
      const uint32_t words = span * kSpanBytes + swizzled_offset(quad, 32 * block);
      kept_[kTokenWords] = ring + words;
      kept_[kTokenRest] = ring + (words ^ 16);
    }
    ptx::pin(kept_);
  }

  // `slot` is that of the share's first stage.
  __device__ __forceinline__ void compute(Slot slot, ptx::Successor successor) {
    const StreamTuning& tuning = params_.tuning;
    const Epilogue& epilogue = params_.epilogue;
    Cursor cursor{slot.barriers().full(), static_cast<uint32_t>(slot.parity)};
    skip(cursor, team_);
    ptx::follow_earlier_grid(successor);
    const float alpha = alpha_of(epilogue, share_.group);
    bool is_full = false;
#pragma unroll 1
    for (int stage = share_.k_begin + team_; stage < share_.k_end; stage += tuning.teams) {
      if (!is_full) ptx::mbarrier_wait(cursor.full, cursor.parity);
      is_full = consume(cursor, stage < static_cast<int>(kept_[kStagesInK]) ? 0x7F7F : 0);
    }
    // Pinned, so that nothing which follows from it takes a register during the loop.
    uint32_t thread[] = {threadIdx.x};
    ptx::pin(thread);
    const uint32_t base = kept_[kBarriersEnd] - tuning.stages * kPairBytes - kStageBarriers;
    TileSums<kTokens>(params_, share_, base, thread[0])
        .store(sums_, deficit(kType) * (kPacked ? deficit(kType) : 1), alpha);
  }

 private:
  static constexpr int kTokens = kDesign.tokens;
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kTokenBytes = kDesign.token_bytes();
  static constexpr int kSpanBytes = kDesign.span_bytes();
  static constexpr bool kPacked = kDesign.packed();
  static constexpr ng_dtype kType = kDesign.operand();

  // What a lane keeps in registers, and the compiler would work out again for each stage. Addresses
  // lack `stage_of`.
  enum Kept : uint8_t {
    kBarriersEnd,
    kCodes,
    kScales,
    kScaleBytes,
    kStagesInK,
    kTokenWords,
    kTokenRest,
    kKept
  };

  // A slot, named by the address of its `full` barrier, from which all others take one instruction.
  struct Cursor {
    uint32_t full;
    uint32_t parity;
  };

  __device__ uint32_t stage_of(uint32_t full) const { return full * params_.layout.stage_units; }

  __device__ __forceinline__ void skip(Cursor& cursor, int stages) const {
    cursor.full += stages * kPairBytes;
    if (cursor.full < kept_[kBarriersEnd]) return;
    cursor = {cursor.full - params_.tuning.stages * kPairBytes, cursor.parity ^ 1};
  }

  // What a lane holds of two rows, or of its NVFP4 tokens.
  struct Blocks {
    uint2 codes[2];
    uint32_t scales;

    __device__ uint32_t pair(int row, int word, int index) const {
      return apply_scale<kType>(widen_apart<kType>(word == 0 ? codes[row].x : codes[row].y, index),
                                scales, row);
    }
  };

  __device__ __forceinline__ Blocks read_strip(uint32_t stage, int strip, uint32_t mask) const {
    const auto words = shared_at<uint2>(stage + kept_[kScales] + 8 * strip * 16);
    const uint32_t first = stage + kept_[kCodes] + 8 * strip * kStageRowBytes;
    return {{shared_at<uint2>(first), shared_at<uint2>(first + 32 * kStageRowBytes)},
            widen_scales<kType>(ptx::prmt(words.x, words.y, kept_[kScaleBytes]) & mask)};
  }

  __device__ __forceinline__ Blocks read_packed_tokens(uint32_t stage, uint32_t mask) const {
    Blocks tokens{};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      tokens.codes[octet] =
          shared_at<uint2>(stage + kept_[kTokenWords] + 8 * octet * kStageRowBytes);
      tokens.scales |= shared_at<uint8_t>(stage + kept_[kTokenRest] + 8 * octet * 16) << 8 * octet;
    }
    tokens.scales = widen_scales<kType>(tokens.scales & mask);
    return tokens;
  }

  // `mask` clears the signs of two scales, or all of them past the end of K. It moves `cursor` on
  // to the team's next slot, and returns whether that is full: asked half-way, the answer costs no
  // stall.
  __device__ __forceinline__ bool consume(Cursor& cursor, uint32_t mask) {
    const uint32_t stage = stage_of(cursor.full);
    bool is_full = false;
    Blocks strips[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) strips[strip] = read_strip(stage, strip, mask);
    const Blocks packed = kPacked ? read_packed_tokens(stage, mask) : Blocks{};

#pragma unroll
    for (int word = 0; word < 2; ++word) {
      uint32_t b[kOctets][4];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t offset =
            kept_[word == 0 ? kTokenWords : kTokenRest] + 8 * octet * kStageRowBytes;
        const uint4 wide = kPacked ? uint4{} : shared_at<uint4>(stage + offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          b[octet][i] = kPacked ? packed.pair(octet, word, i)
                                : pair_apart({wide.x, wide.y, wide.z, wide.w}, i);
        }
      }
      if (word == 1) {
        ptx::mbarrier_arrive(cursor.full + kPairBytes / 2);
        skip(cursor, params_.tuning.teams);
        is_full = __all_sync(~0U, ptx::mbarrier_test_wait(cursor.full, cursor.parity));
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) multiply(strips[strip], word, b, sums_[strip]);
    }
    return is_full;
  }

  __device__ __forceinline__ static void multiply(const Blocks& strip, int word,
                                                  const uint32_t (&b)[kOctets][4],
                                                  float (&sums)[kOctets][4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t a[] = {strip.pair(0, word, i), strip.pair(1, word, i),
                            strip.pair(0, word, i + 1), strip.pair(1, word, i + 1)};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::mma_m16n8k16<kType == NG_BFLOAT16>(sums[octet], a, b[octet][i], b[octet][i + 1]);
      }
    }
  }

  const StreamParams& params_;
  const Share& share_;
  const int team_;
  uint32_t kept_[kKept];
  float sums_[kStrips][kOctets][4] = {};
};

template <StreamDesign kDesign>
__device__ __forceinline__ void load_weights(const StreamParams& params, const Share& share,
                                             Slot slot) {
  constexpr int kFirst = kStreamRing + kDesign.token_bytes();
  const Ring ring{kFirst, params.layout.stage_bytes, params.tuning.stages, params.tuning.teams};
  TileLoader<false>(params.w, share.group, share.col, params.evict_weights, !params.early_weights)
      .load_packed(ring, slot, share.k_begin, share.k_end);
}

template <StreamDesign kDesign>
__device__ __forceinline__ void load_tokens(const StreamParams& params, const Share& share,
                                            Slot slot) {
  const Ring ring{kStreamRing, params.layout.stage_bytes, params.tuning.stages,
                  params.tuning.teams};
  const TileLoader<false> loader(params.x, share.group, share.token, false, true);
  if constexpr (kDesign.packed()) {
    loader.load_packed(ring, slot, share.k_begin, share.k_end);
  } else {
    loader.load_wide<kDesign.span_bytes()>(ring, slot, share.k_begin, share.k_end);
  }
}

// Only under a limit on SMs, and then unsplit, does a block have more than one tile. The loaders
// then wait until the last one's sums have left the ring, which may be before the earlier grid
// ends.
template <bool kConsumes, class Visit>
__device__ __forceinline__ void for_each_share(const StreamParams& params, Visit&& visit) {
  const int rank = static_cast<int>(blockIdx.x) % params.split;
  Slot slot;
#pragma unroll 1
  for (int tile = static_cast<int>(blockIdx.x) / params.split, parity = 0;; parity ^= 1) {
    const int line = tile / params.token_tiles;
    visit(Share{rank, line / params.col_tiles, tile % params.token_tiles * params.x.box_rows,
                line % params.col_tiles * params.tuning.rows, params.k_blocks * rank / params.split,
                params.k_blocks * (rank + 1) / params.split},
          slot);
    tile += params.clusters;
    if (tile >= params.tiles) return;
#pragma unroll 1
    for (int i = 0; i < params.k_blocks; ++i) slot.advance(params.tuning.stages);
    if constexpr (kConsumes) {
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive(shared_address(kTileDoneBarrier));
    } else {
      ptx::mbarrier_wait_watched(shared_address(kTileDoneBarrier), parity);
    }
    __syncwarp();
  }
}

template <size_t kIndex>
__global__ void __launch_bounds__(kMaxStreamThreads, 2)
    nvfp4_stream_kernel(const __grid_constant__ StreamParams params,
                        const ptx::Successor successor) {
  constexpr StreamDesign kDesign = kStreamDesigns[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  const int consumers = params.tuning.consumer_warps();
  const bool splits = params.tuning.split > 1;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int i = warp; i < params.tuning.stages; i += consumers + 2) {
      const Slot slot{i};
      ptx::mbarrier_init(slot.barriers().full(), params.w.arrivals() + params.x.arrivals());
      ptx::mbarrier_init(slot.barriers().empty(), 32 * params.tuning.team_warps());
    }
    if (warp == consumers) ptx::mbarrier_init(shared_address(kInboxBarrier), 1);
    if (warp == consumers + 1) ptx::mbarrier_init(shared_address(kTileDoneBarrier), 32 * consumers);
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  if (splits) ptx::cluster_arrive_relaxed();

  if (warp < consumers) {
    if (splits) ptx::cluster_wait();
    for_each_share<true>(params, [&](const Share& share, Slot slot) {
      Consumer<kDesign>(params, share, warp).compute(slot, successor);
    });
    return;
  }
  for_each_share<false>(params, [&](const Share& share, Slot slot) {
    if (warp == consumers) return load_weights<kDesign>(params, share, slot);
    load_tokens<kDesign>(params, share, slot);
  });
  if (splits) ptx::cluster_wait();
}

template <size_t... kIndices>
constexpr auto launchers(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{&cuda::launch_kernel<nvfp4_stream_kernel<kIndices>, StreamParams>...};
}

}  // namespace

Status launch_stream(const GemmProblem& problem, size_t index, const StreamTuning& tuning,
                     const Launch& launch) {
  static constexpr auto kLaunchers = launchers(std::make_index_sequence<kStreamDesigns.size()>());
  const StreamDesign& design = kStreamDesigns[index];
  const Target& target = launch.target;
  const int64_t groups = problem.grouping.groups;

  StreamParams params{};
  NG_TRY(encode_operand(problem.w.codes, problem.w.scales, problem.w.scale_layout,
                        {groups, problem.n, problem.k}, tuning.rows, params.w));
  NG_TRY(encode_operand(problem.x.codes, problem.x.scales, problem.x.scale_layout,
                        {groups, problem.m, problem.k}, design.tokens, params.x));
  params.epilogue = problem.epilogue;
  params.tuning = tuning;
  params.layout = stream_layout(design, tuning);
  params.split = Divisor(tuning.split);
  params.token_tiles = Divisor(static_cast<int>(ceil_div(problem.m, design.tokens)));
  params.col_tiles = Divisor(static_cast<int>(ceil_div(problem.n, tuning.rows)));
  params.tiles = static_cast<int>(stream_tiles(problem, design, tuning.rows));
  params.clusters = static_cast<int>(cuda::blocks_for(params.tiles, target));
  params.k_blocks = static_cast<int>(ceil_div(problem.k, kStageK));
  params.early_weights = target.options.dependent_launch && target.options.constant_weights;
  params.evict_weights = problem.m <= design.tokens && (groups == 1 || params.w.layered);
  params.vector_output = problem.epilogue.out.dtype != NG_FLOAT32 && stores_vectors(problem, 4);
  const cuda::Grid grid{int64_t{params.clusters} * tuning.split, tuning.threads(),
                        params.layout.total, tuning.split};
  return kLaunchers[index](grid, launch, params);
}

}  // namespace ng::sm90::nvfp4
