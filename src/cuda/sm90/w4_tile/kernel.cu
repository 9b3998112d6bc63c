// The 4-bit tile loop: out^T = w * x^T, with weights decoded in registers for wgmma.
//
// Each consumer warpgroup owns 64 weight rows, and decodes a batch of steps while the tensor cores
// run the batch before. Where a scale cannot fold into the weights, it scales the sums of each
// group instead, while the tensor cores serve the other warpgroup. FP8 tokens have fp8_tokens.cuh.
//
// Unsplit, a block walks many tiles. Split, a cluster has one and each block a run of K
// (split.cuh).
#include "cuda/common/token_tiles.hpp"
#include "cuda/sm90/common/split.cuh"
#include "cuda/sm90/common/store.cuh"
#include "cuda/sm90/w4_tile/fp8_tokens.cuh"
#include "cuda/sm90/w4_tile/loaders.cuh"
#include "cuda/sm90/w4_tile/plan.hpp"

namespace ng::sm90::w4 {
namespace {

constexpr int kSpanSteps = 4;
constexpr int kSteps = kSpans * kSpanSteps;
constexpr int kBatchSteps = 2;

template <Design kDesign>
class Consumer {
 public:
  __device__ Consumer(const LoopParams& params, const Place& place, int warp)
      : params_(params), place_(place), warp_(warp) {}

  __device__ __forceinline__ void compute(const Tile& tile) {
    const float alpha = alpha_of(params_.problem.epilogue, tile.tokens.group);
    const int word = Decoder::kFoldsScale ? scale_of_run(kScaleK, 4 * quad_lane()) / 4 : 0;
    const int scale_words[] = {scale_word_offset(tile.col, row(), word),
                               scale_word_offset(tile.col, row() + 8, word)};
    const int runs = params_.w.scale_cols * (kScaleK / kRunK) - 4 * quad_lane();
#pragma unroll
    for (float& sum : total_) sum = 0;
#pragma unroll 1
    for (int block = place_.k_begin; block < place_.k_end; ++block) {
      if constexpr (Decoder::kFoldsScale) {
        consume(scale_words, scale_mask(Decoder::kScaleBits, runs - block * kStageRuns));
      } else if constexpr (kType == NG_FLOAT8_E4M3) {
        Fp8Stage<kDesign>(weights_, tokens_, row(), scale_words)
            .add(params_.groups.blocks - block * kStageBlocks, params_.schedule.n - tile.col,
                 total_);
        weights_.advance(params_.layout.stages);
      } else {
        consume_groups(scale_words, block * kStageBlocks);
      }
    }
    store(tile, alpha);
  }

  // The block must outlive TMA's reads of its output buffers.
  __device__ __forceinline__ void end() const {
    if (leads_warpgroup()) ptx::tma_store_wait_read();
  }

 private:
  using Decoder = DecoderOf<kDesign>;
  static constexpr int kScaleK = kDesign.w.scale_cols;
  static constexpr Variant kShape = kDesign.shape;
  static constexpr ng_dtype kType = kDesign.operand();
  static constexpr int kSums = kShape.tokens / 2;

  // What a thread holds of one of its two rows.
  struct Row {
    uint32_t words[4];
    uint32_t scales[2];  // Those of span `quad_lane`,
    uint32_t bytes;      // and from which they came.
  };

  __device__ static int quad_lane() { return lane_index() % 4; }
  __device__ int row() const { return warp_ * kWarpRows + lane_index() / 4; }
  __device__ bool leads_warpgroup() const { return warp_ % 4 == 0 && ptx::elect_sync(); }

  // A stage ends with nothing pending, since ptxas serialises a wgmma whose operands are in flight
  // across a loop's back edge.
  __device__ __forceinline__ void consume(const int (&scale_words)[2], uint32_t mask) {
    weights_.barriers().wait_full();
    Row rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      read_words(rows[i], i, 0);
      const auto word = read_shared<uint32_t>(weights_.scales() + scale_words[i]);
      const uint32_t four = scales_of_span(kScaleK, quad_lane(), word) & mask;
      rows[i].scales[0] = Decoder::scales(four);
      rows[i].scales[1] = Decoder::scales(four >> 16);
      rows[i].bytes = four;
    }
    const bool exceeds = any_exceeds(rows);

    uint32_t previous_slot = 0;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatchSteps) {
      uint32_t a[kBatchSteps][4];
#pragma unroll
      for (int i = 0; i < kBatchSteps; i += 2) widen(rows, (first + i) / 2, a[i], a[i + 1]);
      if (exceeds) [[unlikely]]
        add_excess(rows, first / 2, a);
#pragma unroll
      for (auto& operand : a) ptx::pin(operand);
      if (first + kBatchSteps == kSteps) ptx::mbarrier_arrive(weights_.barriers().empty());
      if (first % kSpanSteps == 0) tokens_.barriers().wait_full();
      start(total_, a, first % kSpanSteps, true);
      ptx::wgmma_wait_group<1>();
      if (first % kSpanSteps == 0 && first > 0) arrive_as_warp(previous_slot);
      if ((first + kBatchSteps) % kSpanSteps == 0) {
        previous_slot = tokens_.barriers().empty();
        tokens_.advance();
      }
    }
    weights_.advance(params_.layout.stages);
    ptx::wgmma_wait_group<0>();
    ptx::pin(total_);
    arrive_as_warp(previous_slot);
  }

  __device__ __forceinline__ static bool any_exceeds(const Row (&rows)[2]) {
    if constexpr (Decoder::kMayExceed) {
      // A block's scale serves two runs, so these are all four.
      const uint32_t bytes = ptx::prmt(rows[0].bytes, rows[1].bytes, 0x6420);
      return __any_sync(~0U, (Decoder::exceeds(bytes) | Decoder::exceeds(bytes >> 16)) != 0);
    }
    return false;
  }

  __device__ __forceinline__ static void add_excess(const Row (&rows)[2], int index,
                                                    uint32_t (&a)[kBatchSteps][4]) {
    if constexpr (Decoder::kMayExceed) {
      const uint32_t bytes = ptx::prmt(rows[0].bytes, rows[1].bytes, index % 2 == 0 ? 0x40 : 0x62);
      const uint32_t excess = Decoder::excess(__shfl_sync(~0U, bytes, index / 2, 4));
#pragma unroll
      for (int i = 0; i < 4 * kBatchSteps; ++i) {
        a[i / 4][i % 4] = decode::scale_pair<kType>(a[i / 4][i % 4], excess, i % 2);
      }
    }
  }

  // A batch is one block of 32, and `first` is the number of the stage's first. Each is waited for,
  // since it may end a group. So does the stage's last.
  __device__ __forceinline__ void consume_groups(const int (&scale_words)[2], int first) {
    const decode::Groups& groups = params_.groups;
    const int within = (1 << min(groups.shift, 3)) - 1;
    weights_.barriers().wait_full();
    uint32_t a[2][kBatchSteps][4];
    centre(scale_words, first, 0, a[0]);
#pragma unroll
    for (int block = 0; block < kStageBlocks; ++block) {
      if (block % 2 == 0) tokens_.barriers().wait_full();
      ptx::pin(partial_);
      start(partial_, a[block % 2], block % 2 * kBatchSteps, (block & within) != 0);
      if (block + 1 < kStageBlocks) centre(scale_words, first, block + 1, a[(block + 1) % 2]);
      float scales[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto word =
            read_shared<uint32_t>(weights_.scales() + scale_words[i] +
                                  groups.word_of(block, groups.scale_size) * kScaleWordsBytes);
        scales[i] = Decoder::scale(groups.scale(word, first + (block & ~within)), groups.is_f16);
      }
      ptx::pin(scales);
      if (block + 1 == kStageBlocks) ptx::mbarrier_arrive(weights_.barriers().empty());
      ptx::wgmma_wait_group<0>();
      ptx::pin(partial_);
      if (block % 2 == 1) {
        arrive_as_warp(tokens_.barriers().empty());
        tokens_.advance();
      }
      if (((block + 1) & within) != 0) continue;
#pragma unroll
      for (int i = 0; i < kSums; ++i) total_[i] = fmaf(scales[i / 2 % 2], partial_[i], total_[i]);
    }
    weights_.advance(params_.layout.stages);
  }

  // Gives the operands of a block, without its scale.
  __device__ __forceinline__ void centre(const int (&scale_words)[2], int first, int block,
                                         uint32_t (&a)[kBatchSteps][4]) const {
    constexpr bool kHasGroups = kDesign.has_groups();
    const decode::Groups& groups = params_.groups;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Row held{};
      read_words(held, i, block);
      const uint32_t codes = gather_bytes(held.words, quad_lane());
      const int place = weights_.scales() + kScaleTileBytes + scale_words[i] +
                        groups.word_of(block, 0) * kScaleWordsBytes;
      const uint32_t zero_points =
          kHasGroups ? groups.zero_points(read_shared<uint32_t>(place), first + block) : 0;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        a[pair / 2][pair % 2 * 2 + i] = Decoder::neighbours(codes, pair, zero_points);
      }
    }
#pragma unroll
    for (auto& operand : a) ptx::pin(operand);
  }

  // Reads the 16 bytes of the thread's row `half` that serve the steps from 2 * index on.
  __device__ __forceinline__ void read_words(Row& held, int half, int index) const {
    const int chunk = kDesign.packed() ? 2 * quad_lane() + index / 4 : index;
    const uint4 words = read_shared<uint4>(weights_.codes() + 8 * half * kStageRowBytes +
                                           swizzled_offset(row(), 16 * chunk));
    held = {{words.x, words.y, words.z, words.w}, {held.scales[0], held.scales[1]}, held.bytes};
  }

  // Gives the operands of steps 2 * index and the next, from one word's worth of each row.
  __device__ __forceinline__ void widen(Row (&rows)[2], int index, uint32_t (&even)[4],
                                        uint32_t (&odd)[4]) const {
    constexpr bool kPermutes = kDesign.packed();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Row& held = rows[i];
      const uint32_t codes =
          kPermutes ? held.words[index % 4] : gather_bytes(held.words, quad_lane());
      if (index + 1 < kSteps / 2 && (!kPermutes || index == 3)) read_words(held, i, index + 1);
      const uint32_t scales = kPermutes ? held.scales[index / 4]
                                        : __shfl_sync(~0U, held.scales[index % 2], index / 2, 4);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t wide =
            kPermutes ? Decoder::apart(codes, pair) : Decoder::neighbours(codes, pair);
        (pair < 2 ? even : odd)[pair % 2 * 2 + i] =
            decode::scale_pair<kType>(wide, scales, kPermutes ? index / 2 % 2 : pair / 2);
      }
    }
  }

  __device__ __forceinline__ void start(float (&sums)[kSums], const uint32_t (&a)[kBatchSteps][4],
                                        int first_step, bool adds) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      const int offset = (first_step + i) * 32;
      ptx::wgmma<kType>(sums, a[i],
                        matrix_descriptor(tokens_.descriptor() + offset / kDescriptorUnit),
                        adds || i > 0);
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void store(const Tile& tile, float alpha) {
    if constexpr (kDesign.can_split()) {
      if (!add_across_cluster<kShape>(params_, place_.rank, warp_, total_)) return;
    }
#pragma unroll
    for (float& sum : total_) sum = __fmul_rn(sum, kDeficitOf<kDesign>);
    if (params_.staged_output && fills_box(tile.tokens, kShape.tokens, params_.schedule.m)) {
      return store_staged(tile, alpha);
    }
    in_batches(total_, ceil_div(tile.tokens.count, 2), [&](int first, const float* sums) {
      finish_transposed<kBatchSums<kSums>>(params_, tile, warp_, 2 * first, alpha, sums);
    });
  }

  // Through the warpgroup's buffer to TMA.
  __device__ __forceinline__ void store_staged(const Tile& tile, float alpha) {
    const Epilogue& epilogue = params_.problem.epilogue;
    const int warpgroup = warp_ / 4;
    const int first_col = tile.col + warpgroup * kSlab;
    if (first_col >= params_.problem.n) return;
    const Corner corner = corner_of<TransposedFragment>(params_, tile, 0, warp_ * kWarpRows);
    apply_epilogue<TransposedFragment>(epilogue, alpha, total_, bias_at(epilogue, corner));
    uint32_t pairs[kSums / 2];
    round_pairs(epilogue.out.dtype, total_, pairs);

    constexpr int kBufferTokens = kDesign.buffer_tokens();
    constexpr int kBufferBytes = kDesign.buffer_bytes();
    const uint32_t buffer = shared_address(params_.layout.output + warpgroup * kBufferBytes);
    const int layer = layer_of(epilogue.out, tile);
#pragma unroll
    for (int first = 0; first < kShape.tokens; first += kBufferTokens) {
      if (leads_warpgroup()) ptx::tma_store_wait_read();
      __syncwarp();
      ptx::bar_sync<4>(1 + warpgroup);
      fill_buffer(buffer, pairs + first / 4);
      ptx::fence_proxy_async();
      ptx::bar_sync<4>(1 + warpgroup);
      if (leads_warpgroup()) send_buffer(buffer, first_col, tile.tokens.row + first, layer);
      __syncwarp();
    }
  }

  __device__ bool swapped() const {
    constexpr bool kCanSwap = kDesign.can_swap();
    return kCanSwap && params_.swapped;
  }

  __device__ __forceinline__ void fill_buffer(uint32_t buffer, const uint32_t* pairs) const {
    constexpr int kBufferTokens = kDesign.buffer_tokens();
    constexpr int kBoxCols = kDesign.box_cols();
    const auto of = [&](int token) {
      const uint32_t* four = pairs + token / 4;
      return uint4{four[0], four[1], four[2], four[3]};
    };
    if (swapped()) {
#pragma unroll
      for (int token = 0; token < kBufferTokens; token += 16) {
        ptx::stmatrix_x4(buffer + swapped_output_offset(kBoxCols, warp_ % 4, lane_index(), token),
                         of(token));
      }
    } else {
#pragma unroll
      for (int token = 0; token < kBufferTokens; token += 16) {
        ptx::stmatrix_x4_trans(buffer + output_offset(warp_ % 4, lane_index(), token), of(token));
      }
    }
  }

  __device__ __forceinline__ void send_buffer(uint32_t buffer, int col, int token,
                                              int layer) const {
    constexpr int kBufferTokens = kDesign.buffer_tokens();
    constexpr int kBoxCols = kDesign.box_cols();
    if (!swapped()) return ptx::tma_store(params_.out_map, {col, token, layer}, buffer);
#pragma unroll
    for (int i = 0; i < kBufferTokens; i += kBoxCols) {
      ptx::tma_store(params_.out_map, {token + i, col, layer}, buffer + 2 * kSlab * i);
    }
  }

  const LoopParams& params_;
  const Place& place_;
  const int warp_;
  WeightStage<kDesign> weights_;
  TokenSlot<kDesign> tokens_;
  float total_[kSums];
  float partial_[kSums];
};

template <size_t kIndex>
__global__ void __launch_bounds__(kDesigns[kIndex].threads(), 1)
    w4_tile_kernel(const __grid_constant__ LoopParams params, const ptx::Successor successor) {
  constexpr Design kDesign = kDesigns[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  initialise_rings<kDesign>(params, warp);
  const Place place = place_of(params.schedule, blockIdx.x);
  __syncthreads();

  if (const int loader = warp - kDesign.shape.consumer_warps(); loader >= 0) {
    if constexpr (kDesign.trades_registers()) ptx::setmaxnreg_dec<kDesign.loader_registers()>();
    if (loader == 0) load_spans<kDesign>(params, place);
    if (loader == 1) load_codes_and_scales<kDesign>(params, place);
    if constexpr (kDesign.can_split()) attend_split<kDesign.shape>(params);
  } else {
    if constexpr (kDesign.trades_registers()) ptx::setmaxnreg_inc<kDesign.consumer_registers()>();
    Consumer<kDesign> consumer(params, place, warp);
    walk_tiles<true>(
        params, place, [&] { ptx::follow_earlier_grid(successor); },
        [&](const Tile& tile) { consumer.compute(tile); });
    consumer.end();
  }
}

Status encode_maps(const Design& design, LoopParams& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  NG_TRY(encode_operand(problem.w, {groups, problem.n, problem.k}, design.shape.rows, false,
                        params.w));
  const int64_t k = design.packed() ? problem.x.codes.row_stride : problem.k;
  NG_TRY(params.encode_x_maps(k, design.span_k()));
  if (!params.staged_output) return {};
  const Matrix& out = problem.epilogue.out;
  return params.swapped ? encode_tensor_map(out, {groups, problem.n, problem.m}, kSlab,
                                            design.box_cols(), params.out_map)
                        : encode_tensor_map(out, {groups, problem.m, problem.n},
                                            design.buffer_tokens(), kSlab, params.out_map);
}

}  // namespace

Status launch_gemm(const GemmProblem& given, size_t index, const Tuning& tuning, bool swapped,
                   const Launch& launch) {
  const GemmProblem problem = swapped ? with_roles_swapped(given) : given;
  const Design& design = kDesigns[index];
  const int tokens = design.shape.tokens;
  const Options& options = launch.target.options;

  LoopParams params{};
  params.problem = problem;
  params.swapped = swapped;
  params.groups = map_groups(problem);
  params.schedule = schedule_of(problem, design, tuning, launch.target);
  params.layout = shared_layout(design, tuning);
  params.x_box_rows = box_heights<kTokenBoxes>(params.schedule.m, tokens, is_listed(problem));
  params.early_stages =
      options.dependent_launch && options.constant_weights && !swapped ? tuning.stages : 0;
  params.evict_weights = reads_weights_once(problem, tokens);
  params.staged_output = tuning.split == 1 && has_staged_output(given);
  params.paired_output = stores_vectors(given, 2);
  const int64_t layers = widened_layers(problem);
  if (design.packed()) {
    const int64_t pitch = round_up(problem.k, kStageK);
    params.problem.x.codes = {static_cast<char*>(launch.scratch) + widened_offset(problem, design),
                              NG_FLOAT16, layers > 1 ? problem.m * pitch : 0, pitch, 1};
  }
  NG_TRY(encode_maps(design, params));

  if (is_listed(problem)) {
    NG_TRY(portable::prepare_token_tiles(problem, tokens, launch.scratch, launch,
                                         params.schedule.list));
  }
  if (design.packed()) NG_TRY(widen_tokens(problem, layers, params.problem.x.codes.data, launch));
  return cuda::with_index<kDesigns.size()>(index, [&](auto each) {
    return cuda::launch_kernel<w4_tile_kernel<each()>>(params.grid(design.threads()), launch,
                                                       params);
  });
}

}  // namespace ng::sm90::w4
