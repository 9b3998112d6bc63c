// The finishers, which turn the entries of an inbox into the output. A thread takes one column, and
// has its addresses and terms ready before the sums come.
//
// An inbox's `full` barrier takes an arrival from each of the CTA's consumer threads, and in a
// cluster the entries' bytes. Its `empty` barrier takes one from each of its own finisher threads,
// and one from each finisher warp of a peer. Those come only if the inbox is needed again, so a CTA
// waits for all that is sent to it, and may exit before its peers.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/sm90/layer/params.cuh"

namespace ng::sm90::layer {

template <Role kRole>
class Finisher {
 public:
  __device__ Finisher(const Params& params, const Work<kRole>& work)
      : params_(params),
        work_(work),
        base_(kept_base()),
        split_(params.tiling.split.value()),
        has_gate_(kRole != Role::kDown && params.has_gate),
        column_((threadIdx.x - 32 * kConsumerWarps) & (has_gate_ ? kSlab / 2 - 1 : kSlab - 1)),
        first_((threadIdx.x - 32 * kConsumerWarps) >> (has_gate_ ? 5 : 6)) {}

  // kLinear: a result for each of the CTA's tokens.
  __device__ __forceinline__ void finish(const Tile& tile) const {
    const Epilogue& epilogue = params_.epilogue;
    const Column column = column_of(tile, 0);
    for_each_token(tile, column, params_.input.rows, params_.tiling.parts(), epilogue.addend,
                   epilogue.out, [&](int /*token*/, uint32_t entries, float addend) {
                     return result(column, entries, addend);
                   });
  }

  // kGateUp: a result for each slot of the tile's expert whose token is the CTA's.
  __device__ __forceinline__ void finish_slots(const Tile& tile, Divisor top_k) const {
    const Sorting& table = sorting();
    const Matrix& out = params_.epilogue.out;
    const int begin = table.starts[tile.run];
    const Column column = column_of(tile, expert_in(table.sorted[begin]));
    const int end = column.exists ? table.starts[tile.run + 1] : 0;
    const BarrierPair barriers = tile.inbox_barriers(base_);
#pragma unroll 1
    for (int place = begin + first_; place < end; place += step()) {
      const int slot = slot_in(table.sorted[place]);
      const int token = slot / top_k;
      const int own = token / params_.tiling.split;
      if (token - own * split_ != work_.rank) continue;
      uint32_t entries = column.entries + own * params_.tiling.parts() * kEntryBytes;
      char* target = address_in(out, slot, column.col);
      asm volatile("" : "+r"(entries), "+l"(target));
      barriers.wait_full();
      store(target, out.dtype, result(column, entries, 0));
    }
    barriers.wait_full();
    release(tile);
  }

  // kDown: the weighted sum of each token's slots, as in the expert layer's last step.
  __device__ __forceinline__ void combine(const Tile& tile, const ExpertsProblem& experts) const {
    const Sorting& table = sorting();
    const auto add_slots = [&](int token, uint32_t entries, float addend) {
      float sum = 0;
#pragma unroll 4
      for (int choice = 0; choice < experts.top_k; ++choice) {
        const int slot = token * experts.top_k + choice;
        const float value = shared_at<float>(entries + choice * kEntryBytes);
        const float term =
            rounded_product(table.weights[slot], round_to(experts.inner_dtype, value));
        sum += table.keys[slot] == kNoExpertKey ? 0 : term;
      }
      sum = rounded_product(sum, experts.scale);
      return experts.addend.present() ? rounded_sum(sum, addend) : sum;
    };
    for_each_token(tile, column_of(tile, 0), experts.tokens, experts.top_k, experts.addend,
                   experts.out, add_slots);
  }

 private:
  static constexpr int kPartsAtOnce = 4;
  static constexpr int kMostTurns = 16 * kSlab / (32 * kFinisherWarps);

  // A thread's column of the output. It has one row of the tile, or a gate's and its partner's.
  struct Column {
    int col;
    uint32_t entries;  // The address of its first row in the first entry.
    int up;            // From there to its second.
    int rows[2];
    float bias[2];
    float w_scales[2];  // By row, in an ordered split.
    bool exists;
  };

  __device__ int step() const { return 32 * kFinisherWarps / kSlab * (has_gate_ ? 2 : 1); }

  // These two choose without a branch.
  __device__ static float round_to(ng_dtype dtype, float value) {
    const float narrow = dtype == NG_FLOAT16
                             ? __half2float(__ushort_as_half(round_pair<NG_FLOAT16>(value, 0)))
                             : bits_to_float(round_pair<NG_BFLOAT16>(0, value));
    return dtype == NG_FLOAT32 ? value : narrow;
  }

  __device__ static void store(char* target, ng_dtype dtype, float value) {
    const uint32_t bits =
        dtype == NG_FLOAT16 ? round_pair<NG_FLOAT16>(value, 0) : round_pair<NG_BFLOAT16>(value, 0);
    __builtin_assume(__isGlobal(target));
    if (dtype == NG_FLOAT32) *reinterpret_cast<float*>(target) = value;
    if (dtype != NG_FLOAT32) *reinterpret_cast<uint16_t*>(target) = static_cast<uint16_t>(bits);
  }

  __device__ static int bytes_of(const Matrix& out) { return out.dtype == NG_FLOAT32 ? 4 : 2; }
  __device__ static char* address_in(const Matrix& out, int row, int col) {
    return static_cast<char*>(out.data) + out.offset(0, row, col) * bytes_of(out);
  }

  __device__ __forceinline__ Column column_of(const Tile& tile, int expert) const {
    const Tiling& tiling = params_.tiling;
    const int shift = has_gate_ && params_.gate.interleaved ? 1 : 0;
    const int rows[]{column_ << shift, (column_ << shift) + (shift == 1  ? 1
                                                             : has_gate_ ? tiling.box_rows
                                                                         : 0)};
    Column column{.col = (tile.row >> shift) + column_,
                  .entries = base_ + params_.layout.inboxes + tile.inbox(params_.layout) +
                             entry_offset(rows[0]),
                  .up = entry_offset(rows[1]) - entry_offset(rows[0]),
                  .rows = {rows[0], rows[1]}};
    column.exists = rows[1] < tiling.rows && column.col < params_.out_cols;
    if (const Matrix& bias = params_.epilogue.bias; kRole != Role::kDown && bias.present())
        [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = tiling.weight_row(tile.row, rows[i]);
        column.bias[i] = read_if(column.exists, bias, bias.offset(expert, 0, row));
      }
    }
    if (kRole != Role::kDown && tiling.ordered && !params_.by_block) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float* scale =
            params_.w_scales.at<float>(expert, tiling.weight_row(tile.row, rows[i]), 0);
        ptx::ld_global_if(column.exists, column.w_scales[i], scale);
      }
    }
    return column;
  }

  // Stores `value(token, entries, addend)` for this thread's tokens, each of `parts` entries.
  template <class Value>
  __device__ __forceinline__ void for_each_token(const Tile& tile, const Column& column, int tokens,
                                                 int parts, const Matrix& addend, const Matrix& out,
                                                 Value&& value) const {
    const int token_step = step() * split_;
    int token = column.exists ? first_ * split_ + work_.rank : tokens;
    float terms[kMostTurns] = {};
    if (addend.present()) [[unlikely]] {
#pragma unroll
      for (int turn = 0; turn < kMostTurns; ++turn) {
        const int row = token + turn * token_step;
        terms[turn] = read_if(row < tokens, addend, addend.offset(0, row, column.col));
      }
    }
    uint32_t entries = column.entries + first_ * parts * kEntryBytes;
    char* target = address_in(out, token, column.col);
    int64_t target_step = token_step * out.row_stride * bytes_of(out);
    asm volatile("" : "+r"(entries), "+l"(target), "+l"(target_step));
    tile.inbox_barriers(base_).wait_full();
#pragma unroll 1
    for (; token < tokens; token += token_step, target += target_step) {
      store(target, out.dtype, value(token, entries, terms[0]));
      entries += step() * parts * kEntryBytes;
#pragma unroll
      for (int turn = 1; turn < kMostTurns; ++turn) terms[turn - 1] = terms[turn];
    }
    release(tile);
  }

  __device__ __forceinline__ void add_parts(const Column& column, uint32_t entries,
                                            float (&sums)[2][1]) const {
    const float zero = split_ > 1 ? 0.0F : -0.0F;  // The other loops add their parts to +0.
#pragma unroll
    for (int i = 0; i < 2; ++i) sums[i][0] = zero + shared_at<float>(entries + i * column.up);
#pragma unroll 1
    for (int first = 1; first < split_; first += kPartsAtOnce) {
#pragma unroll
      for (int i = 0; i < 2 * kPartsAtOnce; ++i) {
        const int part = first + i / 2;
        // Adding -0 changes nothing.
        sums[i % 2][0] += part < split_
                              ? shared_at<float>(entries + part * kEntryBytes + i % 2 * column.up)
                              : -0.0F;
      }
    }
  }

  // The steps of a consumer that has all of K.
  __device__ __forceinline__ void add_blocks(const Column& column, uint32_t entries,
                                             float (&sums)[2][1]) const {
    const uint32_t pads = entries - entry_offset(column.rows[0]) + kEntryScales;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t partials = entries + i * column.up;
      const uint32_t scales = pads + 4 * (column.rows[i] / kWarpRows);
      const int end = i == 0 || has_gate_ ? params_.tiling.k_blocks * kEntryBytes : 0;
      float sum = 0;
#pragma unroll 8
      for (int at = 0; at < end; at += kEntryBytes) {
        const float scale = shared_at<float>(scales + at);
        sum = fmaf(params_.by_block ? scale : 1, shared_at<float>(partials + at), sum);
      }
      sums[i][0] =
          params_.by_block ? sum : scaled(sum, column.w_scales[i], shared_at<float>(scales));
    }
    if (!has_gate_) sums[1][0] = sums[0][0];
  }

  __device__ __forceinline__ float result(const Column& column, uint32_t entries,
                                          float addend) const {
    const Epilogue& epilogue = params_.epilogue;
    float sums[2][1];
    if (params_.tiling.ordered) [[unlikely]] {
      add_blocks(column, entries, sums);
    } else {
      add_parts(column, entries, sums);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      apply_epilogue<QuadFragment>(
          epilogue, epilogue.alpha, sums[i], [&](int /*col*/) { return column.bias[i]; },
          [&](int /*token*/, int /*col*/) { return addend; });
    }
    if (kRole == Role::kLinear && params_.gate.function == NG_FUNCTION_NONE) return sums[0][0];
    const float gate = round_to(params_.gated_dtype, sums[0][0]);
    const float up = round_to(params_.gated_dtype, sums[1][0]);
    const auto apply = [&](auto function) {
      return activate<cuda::FastMath, decltype(function)::value>(params_.gate, gate, up);
    };
    if (params_.gate.function == NG_FUNCTION_SWIGLU) [[likely]] {
      return apply(std::integral_constant<ng_function, NG_FUNCTION_SWIGLU>{});
    }
    return with_function(params_.gate.function, apply);
  }

  __device__ __forceinline__ void release(const Tile& tile) const {
    __syncwarp();
    if (!tile.is_reused) return;
    const uint32_t empty = tile.inbox_barriers(base_).empty();
    ptx::mbarrier_arrive(empty);
    if (lane_index() < split_ && lane_index() != work_.rank) {
      ptx::mbarrier_arrive_cluster(ptx::mapa(empty, lane_index()));
    }
  }

  const Params& params_;
  const Work<kRole>& work_;
  const uint32_t base_;
  const int split_;
  const bool has_gate_;
  const int column_;
  const int first_;  // Of its tokens or slots.
};

}  // namespace ng::sm90::layer
