// The 4-bit stream loop, for few tokens: out^T = w * x^T on mma.sync.
//
// Decoding the weights takes about as long as reading them, so the loop is built to issue few
// instructions. A lane takes one run of 16 elements from each of eight rows, and pairs elements r
// and r + 4 of a word, which need no shuffle. Both operands come from registers, so the tokens are
// paired in the same way.
//
// Where a scale cannot fold into the weights, an mma must stay within a block of 32. A lane then
// takes one word of each of the span's two blocks, whose sums it scales apart.
//
// Two warps fill one ring, with weights and with tokens. The others each take 64 rows of one span.
//
// A block has one tile, unless there is a limit on SMs or a list of tiles. Through a list the ring
// runs on from tile to tile, so that the next expert's weights arrive while the sums are stored.
#include "cuda/common/token_tiles.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/w4_stream/plan.hpp"
#include "cuda/sm90/w4_stream/sums.cuh"

namespace ng::sm90::w4 {
namespace {

using Slot = Position<kStageBarriers>;
static_assert(kStageBarriers + kMaxSlots * kPairBytes <= kStreamRing);

// A team's next slot, named by the address of its `full` barrier, from which all others take one
// instruction.
struct Cursor {
  uint32_t full;
  uint32_t parity;
  int stage;  // Of K. Teams keep their turns from one tile to the next.
};

template <StreamDesign kDesign>
class Consumer {
 public:
  __device__ Consumer(const StreamParams& params, const Tile& tile, int warp)
      : params_(params), tile_(tile) {
    const int span = warp % kSpans;
    const int quad = lane_index() / 4;
    const int run = lane_index() % 4;
    const int word = scale_of_run(kScaleK, 4 * span) >> 2;
    const int byte = (scale_of_run(kScaleK, 4 * span) & 3) + scale_of_run(kScaleK, run);
    const int row = (warp / kSpans & params.tuning.slab_shift()) * kSlab + quad_row(quad);
    const uint32_t barriers = shared_address(kStageBarriers);
    const uint32_t ring = shared_address(kStreamRing) - stage_of(barriers);
    kept_[kBarriersEnd] = barriers + params.layout.barrier_bytes;
    kept_[kCodes] = ring + kTokenBytes + swizzled_offset(row, 32 * span + 8 * run);
    kept_[kScales] = ring + kTokenBytes + params.tuning.rows * kStageRowBytes +
                     scale_word_offset(tile.col, row, word);
    kept_[kScaleBytes] = 0x40 + 0x11 * byte;
    kept_[kStagesInK] = ceil_div(params.w.scale_cols - 4 * word - byte, kStageK / kScaleK);
    static_assert(Decoder::kFoldsScale == kDesign.folds_scale() &&
                  (Decoder::kFoldsScale || !kPacked));
    if constexpr (!Decoder::kFoldsScale) {
      const decode::Groups& groups = params.groups;
      const int matrix = lane_index() / 8;  // Of ldmatrix.
      const int source = row - quad_row(quad) + quad_row(lane_index() % 8) + matrix % 2 * 32;
      const uint32_t scales = kept_[kScales] - word * kScaleWordsBytes;
      const uint32_t words = span * kSpanBytes + swizzled_offset(quad_token(quad), 16 * run);
      kept_[kCodes] = ring + kTokenBytes + swizzled_offset(source, 32 * span + matrix / 2 * 16);
      kept_[kScales] = scales + groups.word_of(2 * span, groups.scale_size) * kScaleWordsBytes;
      kept_[kZeroPoints] =
          scales + kScaleTileBytes + groups.word_of(2 * span, 0) * kScaleWordsBytes;
      kept_[kFirstBlock] = 2 * span;
      kept_[kTokenWords] = ring + words;
      kept_[kTokenRest] = ring + (words ^ 64);
    } else if constexpr (kPacked) {
      const int origin = params.x.scale_origin(tile.tokens.row);
      kept_[kTokenWords] = ring + swizzled_offset(quad, 32 * span + 8 * run);
      kept_[kTokenRest] = ring + kSpanBytes + scale_word_offset(origin, quad, word) + byte;
    } else {
      const uint32_t words = span * kSpanBytes + swizzled_offset(quad, 32 * run);
      kept_[kTokenWords] = ring + words;
      kept_[kTokenRest] = ring + (words ^ 16);
    }
    ptx::pin(kept_);
  }

  __device__ __forceinline__ void compute(const Place& place, Cursor& cursor,
                                          ptx::Successor successor) {
    const StreamTuning& tuning = params_.tuning;
    ptx::follow_earlier_grid(successor);
    const float alpha = begin_alpha(params_.epilogue, tile_.tokens.group);
    bool is_full = false;
#pragma unroll 1
    for (; cursor.stage < place.k_end; cursor.stage += tuning.teams) {
      if (!is_full) ptx::mbarrier_wait(cursor.full, cursor.parity);
      if constexpr (Decoder::kFoldsScale) {
        const bool in_k = cursor.stage < static_cast<int>(kept_[kStagesInK]);
        is_full = consume(cursor, in_k ? Decoder::kScaleBits * 0x101 : 0);
      } else {
        is_full = consume_blocks(cursor);
      }
    }
    cursor.stage -= params_.schedule.k_blocks;
    // Pinned, so that nothing which follows from it takes a register during the loop.
    uint32_t thread[] = {threadIdx.x};
    ptx::pin(thread);
    const uint32_t base = kept_[kBarriersEnd] - params_.layout.barrier_bytes - kStageBarriers;
    TileSums<kTokens, !Decoder::kFoldsScale>(params_, place.rank, base, thread[0])
        .store(tile_, sums_, kDeficitOf<kDesign>, end_alpha(params_.epilogue, alpha));
    if (!params_.drains_ring) return;
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(base + kTileDoneBarrier);
  }

 private:
  using Decoder = DecoderOf<kDesign>;
  static constexpr int kScaleK = kDesign.w.scale_cols;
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
    kKept,
    // These take the places of two that only folded scales need.
    kZeroPoints = kScaleBytes,
    kFirstBlock = kStagesInK
  };

  __device__ uint32_t stage_of(uint32_t full) const { return full * params_.layout.stage_units; }

  // Frees the slot, moves on to the team's next, and returns whether that is full. Asked half-way
  // through a stage, the answer costs no stall.
  __device__ __forceinline__ bool advance(Cursor& cursor) const {
    ptx::mbarrier_arrive(cursor.full + kPairBytes / 2);
    cursor.full += params_.tuning.teams * kPairBytes;
    const bool wraps = cursor.full >= kept_[kBarriersEnd];
    cursor.full -= wraps ? params_.layout.barrier_bytes : 0;
    cursor.parity ^= wraps;
    return __all_sync(~0U, ptx::mbarrier_test_wait(cursor.full, cursor.parity));
  }

  // What a lane holds of two rows, or of its 4-bit tokens.
  struct Runs {
    uint2 codes[2];
    uint32_t scales;
    uint32_t bytes;  // From which they came.

    __device__ uint32_t pair(int row, int word, int index) const {
      const uint32_t codes_apart = Decoder::apart(word == 0 ? codes[row].x : codes[row].y, index);
      return decode::scale_pair<kType>(codes_apart, scales, row);
    }
  };

  __device__ __forceinline__ Runs read_strip(uint32_t stage, int strip, uint32_t mask) const {
    const auto words = shared_at<uint2>(stage + kept_[kScales] + 8 * strip * 16);
    const uint32_t first = stage + kept_[kCodes] + 8 * strip * kStageRowBytes;
    const uint32_t bytes = ptx::prmt(words.x, words.y, kept_[kScaleBytes]) & mask;
    return {{shared_at<uint2>(first), shared_at<uint2>(first + 32 * kStageRowBytes)},
            Decoder::scales(bytes),
            bytes};
  }

  __device__ __forceinline__ Runs read_packed_tokens(uint32_t stage, uint32_t mask) const {
    Runs tokens{};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      tokens.codes[octet] =
          shared_at<uint2>(stage + kept_[kTokenWords] + 8 * octet * kStageRowBytes);
      tokens.scales |= shared_at<uint8_t>(stage + kept_[kTokenRest] + 8 * octet * 16) << 8 * octet;
    }
    tokens.scales = Decoder::scales(tokens.scales & mask);
    return tokens;
  }

  __device__ __forceinline__ void read_tokens(uint32_t stage, int word,
                                              uint32_t (&b)[kOctets][4]) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint32_t offset = word == 0 ? kept_[kTokenWords] : kept_[kTokenRest];
      const auto wide = shared_at<uint4>(stage + offset + 8 * octet * kStageRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) b[octet][i] = pair_apart({wide.x, wide.y, wide.z, wide.w}, i);
    }
  }

  // `mask` keeps the bits of two scales, or none past the end of K. It returns as `advance` does.
  __device__ __forceinline__ bool consume(Cursor& cursor, uint32_t mask) {
    const uint32_t stage = stage_of(cursor.full);
    bool is_full = false;
    Runs strips[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) strips[strip] = read_strip(stage, strip, mask);
    if constexpr (Decoder::kMayExceed) {
      uint32_t exceeds = 0;
#pragma unroll
      for (const Runs& strip : strips) exceeds |= Decoder::exceeds(strip.bytes);
      if (__any_sync(~0U, exceeds != 0)) [[unlikely]] {
        add_with_excess(ptx::opaque(stage), mask);
        return advance(cursor);
      }
    }
    const Runs packed = kPacked ? read_packed_tokens(stage, mask) : Runs{};

#pragma unroll
    for (int word = 0; word < 2; ++word) {
      uint32_t b[kOctets][4];
      if constexpr (kPacked) {
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) b[i / 4][i % 4] = packed.pair(i / 4, word, i % 4);
      } else {
        read_tokens(stage, word, b);
      }
      if (word == 1) is_full = advance(cursor);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        multiply([&](int row, int i) { return strips[strip].pair(row, word, i); }, b, sums_[strip]);
      }
    }
    return is_full;
  }

  // It reads each strip anew, for want of registers.
  __device__ __forceinline__ void add_with_excess(uint32_t stage, uint32_t mask) {
#pragma unroll 1
    for (int word = 0; word < 2; ++word) {
      uint32_t b[kOctets][4];
      read_tokens(stage, word, b);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const Runs runs = read_strip(stage, strip, mask);
        const uint32_t excess = Decoder::excess(runs.bytes);
        multiply(
            [&](int row, int i) {
              return decode::scale_pair<kType>(runs.pair(row, word, i), excess, row);
            },
            b, sums_[strip]);
      }
    }
  }

  // What a lane holds of two rows in two blocks, if their sums are scaled.
  struct Blocks {
    uint32_t codes[4];  // By block, then by row.
    uint32_t scales[2];
    uint32_t zero_points[2];
  };

  __device__ __forceinline__ Blocks read_blocks(uint32_t stage, int strip) const {
    Blocks held{};
    ptx::ldmatrix_x4(held.codes,
                     &shared_at<uint32_t>(stage + kept_[kCodes] + 8 * strip * kStageRowBytes));
    ptx::ld_shared(held.scales, stage + kept_[kScales] + 8 * strip * 16);
    if constexpr (kDesign.has_groups()) {
      ptx::ld_shared(held.zero_points, stage + kept_[kZeroPoints] + 8 * strip * 16);
    }
    return held;
  }

  __device__ __forceinline__ bool consume_blocks(Cursor& cursor) {
    const decode::Groups& groups = params_.groups;
    const uint32_t stage = stage_of(cursor.full);
    const int first = cursor.stage * kStageBlocks + static_cast<int>(kept_[kFirstBlock]);
    Blocks next = read_blocks(stage, 0);
    uint32_t b[2][kOctets][4];
    read_tokens(stage, 0, b[0]);
    read_tokens(stage, 1, b[1]);

    bool is_full = false;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Blocks held = next;
      if (strip + 1 < kStrips) next = read_blocks(stage, strip + 1);
      if (strip + 2 == kStrips) is_full = advance(cursor);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        float partial[kOctets][4] = {};
        multiply(
            [&](int row, int i) {
              return Decoder::apart(held.codes[2 * block + row], i,
                                    groups.zero_points(held.zero_points[row], first + block));
            },
            b[block], partial);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) {
          const uint32_t scale = groups.scale(held.scales[i / 2 % 2], first + block);
          float& sum = sums_[strip][i / 4][i % 4];
          sum = fmaf(Decoder::scale(scale, groups.is_f16), partial[i / 4][i % 4], sum);
        }
      }
    }
    return is_full;
  }

  // Adds a word of each of two rows, whose pairs are `pair(row, index)`.
  template <class Pair>
  __device__ __forceinline__ static void multiply(const Pair& pair, const uint32_t (&b)[kOctets][4],
                                                  float (&sums)[kOctets][4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t a[] = {pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::mma_m16n8k16<kType == NG_BFLOAT16>(sums[octet], a, b[octet][i], b[octet][i + 1]);
      }
    }
  }

  const StreamParams& params_;
  const Tile& tile_;
  uint32_t kept_[kKept];
  float sums_[kStrips][kOctets][4] = {};
};

// A list is a variant of its own: its tiles take registers that 16 tokens cannot spare, and its
// walk would lie in the way of a short launch.
template <bool kListed, class Visit>
__device__ __forceinline__ void for_each_tile(const Schedule& schedule, const Place& place,
                                              Visit&& visit) {
  TileWalk<true> walk(schedule, place);
  Tile tile;
  if constexpr (kListed) {
    ptx::griddepcontrol_wait();
    while (walk.next(tile)) visit(tile);
  } else {
    walk.next_plain(tile);
    do visit(tile);
    while (walk.next_plain(tile));
  }
}

// Calls `load(tile, ring, slot)` for each tile, whose part of a stage starts at `offset`. The wait
// for a tile's sums to leave the ring may come before the earlier grid ends.
template <bool kListed, class Load>
__device__ __forceinline__ void fill_ring(const StreamParams& params, const Place& place,
                                          int offset, Load&& load) {
  Ring ring{kStreamRing + offset, params.layout.stage_bytes, params.tuning.stages,
            params.tuning.teams};
  Slot slot;
  int parity = 0;
  for_each_tile<kListed>(params.schedule, place, [&](const Tile& tile) {
    load(tile, ring, slot);
    if constexpr (kListed) {
      ring.unpaced = kMaxSlots;
    } else if (params.drains_ring) {
      ptx::mbarrier_wait_watched(shared_address(kTileDoneBarrier), parity);
      parity ^= 1;
    }
    __syncwarp();
  });
}

template <size_t kIndex, bool kListed>
__global__ void __launch_bounds__(kMaxStreamThreads, 2)
    w4_stream_kernel(const __grid_constant__ StreamParams params, const ptx::Successor successor) {
  constexpr StreamDesign kDesign = kStreamDesigns[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  const int consumers = params.tuning.consumer_warps();
  const bool splits = params.tuning.split > 1;
  const Place place = place_of(params.schedule, blockIdx.x);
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
    const int team = warp / kSpans >> params.tuning.slab_shift();
    Cursor cursor{Slot{team}.barriers().full(), 0, place.k_begin + team};
    for_each_tile<kListed>(params.schedule, place, [&](const Tile& tile) {
      Consumer<kDesign>(params, tile, warp).compute(place, cursor, successor);
    });
    return;
  }
  using Loader = TileLoader<kDesign.w.scale_cols>;
  if (warp == consumers) {
    constexpr int kOffset = kDesign.token_bytes();
    fill_ring<kListed>(params, place, kOffset, [&](const Tile& tile, const Ring& ring, Slot& slot) {
      const Loader loader(params.w, weights_of(params, tile), params.evict_weights,
                          !params.early_weights);
      if constexpr (kStreamDesigns[kIndex].has_groups()) {
        loader.load_grouped(params.groups, ring, slot, place);
      } else {
        loader.load_packed(ring, slot, place);
      }
    });
  } else {
    fill_ring<kListed>(params, place, 0, [&](const Tile& tile, const Ring& ring, Slot& slot) {
      const Loader loader(params.x, tile.tokens, false, true);
      if constexpr (kStreamDesigns[kIndex].packed()) {
        loader.load_packed(ring, slot, place);
      } else {
        loader.template load_wide<kStreamDesigns[kIndex].span_bytes()>(ring, slot, place);
      }
    });
  }
  if (splits) ptx::cluster_wait();
}

}  // namespace

Status launch_stream(const GemmProblem& problem, size_t index, const StreamTuning& tuning,
                     const Launch& launch) {
  const StreamDesign& design = kStreamDesigns[index];
  const Options& options = launch.target.options;
  const int64_t groups = problem.grouping.groups;
  const bool listed = is_listed(problem);

  StreamParams params{};
  NG_TRY(encode_operand(problem.w, {groups, problem.n, problem.k}, tuning.rows, false, params.w));
  NG_TRY(
      encode_operand(problem.x, {groups, problem.m, problem.k}, design.tokens, listed, params.x));
  params.groups = map_groups(problem);
  params.tuning = tuning;
  params.layout = layout_of(problem, design, tuning);
  params.schedule = schedule_of(problem, design, tuning, launch.target);
  params.epilogue = problem.epilogue;
  params.early_weights = options.dependent_launch && options.constant_weights;
  params.evict_weights = reads_weights_once(problem, design.tokens);
  params.vector_output = problem.epilogue.out.dtype != NG_FLOAT32 &&
                         !problem.epilogue.addend.present() && stores_vectors(problem, 4);
  const int clusters = params.schedule.clusters.value();
  params.drains_ring = !listed && params.schedule.items.whole > clusters;
  if (listed) {
    NG_TRY(portable::prepare_token_tiles(problem, design.tokens, launch.scratch, launch,
                                         params.schedule.list));
  }
  const cuda::Grid grid{int64_t{clusters} * tuning.split, tuning.threads(), params.layout.total,
                        tuning.split};
  return cuda::with_index<kStreamDesigns.size()>(index, [&](auto design) {
    return listed ? cuda::launch_kernel<w4_stream_kernel<design(), true>>(grid, launch, params)
                  : cuda::launch_kernel<w4_stream_kernel<design(), false>>(grid, launch, params);
  });
}

}  // namespace ng::sm90::w4
