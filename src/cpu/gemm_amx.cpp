// The blocked loop at the AMX level, for narrow weights.
//
// For each stretch of K it widens the tile's activations to BF16 once, and then its weights a panel
// of columns at a time, transposed. Both are exact. The matrix unit sums one span of a block of
// outputs, and meanwhile the vector unit adds the span before to the FP32 totals, under its scales.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "cpu/amx.hpp"
#include "cpu/gemm_operand.hpp"
#include "cpu/gemm_tile.hpp"

#ifdef NG_AMX

namespace ng::cpu {
namespace {

using amx::kDepth;
using amx::kSide;
using amx::Pairs;
using Isa = Vectors<16>;
using Vector = Isa::Vector;
constexpr int kLanes = Isa::kLanes;
constexpr Level kVectorLevel = Level::kAvx512;
static_assert(kSide == kAmxStep && kMaxTileCols % kSide == 0 && kMaxBlockedRows % kSide == 0);

// The spans of a stretch. The totals come from the L2 cache once for so many, and the weights from
// memory in runs of so many. The widened tokens then fill half a megabyte of that cache.
constexpr int kSpans = 8;

// Adding this many rows of sums beside each step finishes a block in a whole span.
constexpr int kRowsPerStep = kSide * kDepth / kScaleBlock;

// One span of a block's tokens, or of its weights. Those past the tile's edge are zeros.
struct Slab {
  amx::Step steps[kScaleBlock / kDepth];
  float scales[kSide];
};

// The values must be exact in BF16.
NG_INLINE void pack(Pairs& to, const float* values) {
  Pairs low;
  Pairs high;
  load(low, values);
  load(high, values + kLanes);
  to = low >> 16 | high;
}

// Whether a token's span could lead to a subnormal sum. NVFP4 weights are multiples of 2^-10, and
// BF16 values from 2^-109 up are multiples of 2^-116.
NG_INLINE bool has_tiny_value(const float (&values)[kScaleBlock]) {
  uint32_t least = UINT32_MAX;
  // Zero wraps round.
  for (const float value : values)
    least = std::min(least, (std::bit_cast<uint32_t>(value) << 1) - 1);
  return least < (std::bit_cast<uint32_t>(0x1p-109F) << 1) - 1;
}

// Prefetches `bytes` of each of a panel's rows, in `parts` equal parts.
class Lookahead {
 public:
  Lookahead(const uint8_t* codes, int64_t offset, int64_t row_bytes, int64_t bytes, int parts)
      : codes_(codes),
        offset_(offset),
        row_bytes_(row_bytes),
        per_row_(static_cast<int>(ceil_div(bytes, kLine))),
        left_(kSide * per_row_),
        per_part_(ceil_div(left_, parts)) {}

  NG_INLINE void fetch_part() {
    for (const int end = std::max(left_ - per_part_, 0); left_ > end; --left_) {
      prefetch(codes_, offset_ + line_ * kLine);
      if (++line_ == per_row_) {
        line_ = 0;
        offset_ += row_bytes_;
      }
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  const uint8_t* codes_;
  int64_t offset_;
  int64_t row_bytes_;
  int per_row_;
  int left_;
  int per_part_;
  int line_ = 0;
};

class AmxTile {
 public:
  AmxTile(const GemmProblem& problem, const OutputTile& tile)
      : problem_(problem),
        tile_(tile),
        x_(problem.x, tile.group),
        w_(problem.w, tile.group),
        blocks_(ceil_div(tile.rows, kSide)),
        // The odd line keeps a block's rows out of each other's cache sets.
        pitch_(round_up(tile.cols, kSide) + kLanes),
        tokens_(blocks_ * kSpans),
        panel_(kSpans),
        sums_(blocks_ * kSide * pitch_) {}

  NG_INLINE void compute() {
    std::fill_n(sums_.data(), blocks_ * kSide * pitch_, 0.0F);
    amx::acquire_tiles();
    for (int64_t start = 0; start < problem_.k;) {
      for (count_ = 0; count_ < kSpans && start < problem_.k; start += scale_span(problem_)) {
        spans_[count_++] = span_at(problem_, start);
      }
      for (int block = 0; block < blocks_; ++block) {
        for (int i = 0; i < count_; ++i) {
          widen_tokens(block * kSide, spans_[i], tokens_.data()[block * kSpans + i]);
        }
      }
      for (int col = 0; col < tile_.cols; col += kSide) {
        for (int i = 0; i < count_; ++i) widen_panel(col, spans_[i], panel_.data()[i]);
        multiply_panel(col);
      }
    }
    amx::release_tiles();
    finish();
  }

 private:
  NG_INLINE void widen_tokens(int first, Span span, Slab& slab) {
    const int count = piece_length(tile_.rows, first, kSide);
    for (int half = 0; half < kSide; half += kLanes) {
      const WideRows rows{tile_.row + first + half, std::clamp(count - half, 0, +kLanes), wide_[0]};
      widen_activations(x_, w_, span, rows, kVectorLevel);
      for (int i = 0; i < kLanes; ++i) {
        if (i >= rows.count) std::ranges::fill(wide_[i], 0.0F);
        if (x_.format() == formats::kBf16) tiny_[first + half + i] |= has_tiny_value(wide_[i]);
        for (int k = 0; k < span.depth; k += kDepth) {
          pack(slab.steps[k / kDepth][half + i], &wide_[i][k]);
        }
      }
    }
    for (int i = 0; i < kSide; ++i) {
      slab.scales[i] =
          i < count ? x_block_scale(problem_, tile_.group, tile_.row + first + i, span.start) : 0;
    }
  }

  NG_INLINE void widen_panel(int col, Span span, Slab& slab) {
    const int count = piece_length(tile_.cols, col, kSide);
    for (int half = 0; half < kSide; half += kLanes) {
      const WideRows rows{tile_.col + col + half, std::clamp(count - half, 0, +kLanes), wide_[0]};
      widen_weights(w_, span, rows, kVectorLevel);
      for (int i = rows.count; i < kLanes; ++i) std::ranges::fill(wide_[i], 0.0F);
      for (int k = 0; k < span.depth; k += kDepth) {
        Pairs square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) pack(square[i], &wide_[i][k]);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) slab.steps[k / kDepth][half + i] = square[i];
      }
    }
    load_w_scales(problem_, tile_.group, tile_.col + col, count, span, slab.scales);
  }

  // Where the sums in `partial_` belong, and their scales.
  struct Pending {
    float* sums = nullptr;
    const Slab* tokens = nullptr;
    const Slab* weights = nullptr;
  };

  // Meanwhile it fetches the next panel's codes.
  NG_INLINE void multiply_panel(int col) {
    const int length = count_ * scale_span(problem_);
    const int64_t bytes = w_.bytes_of(length);
    const bool last = col + kSide >= tile_.cols;
    const uint8_t* codes = w_.locate(tile_.col + (last ? 0 : col + kSide), spans_[0].start).bytes;
    Lookahead next(codes, last ? bytes : 0, w_.row_bytes(), bytes, blocks_ * length / kDepth);

    Pending pending;
    for (int block = 0; block < blocks_; ++block) {
      for (int i = 0; i < count_; ++i) {
        const Slab& tokens = tokens_.data()[block * kSpans + i];
        const Slab& weights = panel_.data()[i];
        int row = 0;
        for (int step = 0; step < spans_[i].depth / kDepth; ++step, row += kRowsPerStep) {
          amx::accumulate(tokens.steps[step], weights.steps[step]);
          next.fetch_part();
          add_rows(pending, row);
        }
        for (; row < kSide; row += kRowsPerStep) add_rows(pending, row);
        amx::take_sums(partial_);
        pending = {sums_.data() + block * kSide * pitch_ + col, &tokens, &weights};
      }
    }
    for (int row = 0; row < kSide; row += kRowsPerStep) add_rows(pending, row);
  }

  NG_INLINE void add_rows(const Pending& pending, int first) const {
    if (pending.sums == nullptr) return;
    Vector w_scales[kSide / kLanes];
    for (int j = 0; j < kSide / kLanes; ++j)
      load(w_scales[j], pending.weights->scales + j * kLanes);
    const int pitch = pitch_;  // Or else it is read again after each store.
    float* sums = pending.sums + first * pitch;
#pragma GCC unroll 8
    for (int i = 0; i < kRowsPerStep; ++i, sums += pitch) {
      Vector x_scale;
      Isa::broadcast(x_scale, pending.tokens->scales[first + i]);
#pragma GCC unroll 2
      for (int j = 0; j < kSide / kLanes; ++j) {
        Vector partial;
        Vector sum;
        load(partial, &partial_[first + i][j * kLanes]);
        load(sum, sums + j * kLanes);
        Isa::multiply_add(sum, w_scales[j] * x_scale, partial);
        store(sums + j * kLanes, sum);
      }
    }
  }

  // Tokens with tiny values are done again by vectors, which keep subnormals.
  void finish() {
    for (int row = 0; row < tile_.rows;) {
      const auto end =
          static_cast<int>(std::find(tiny_ + row, tiny_ + tile_.rows, !tiny_[row]) - tiny_);
      const OutputTile part{tile_.group, tile_.row + row, tile_.col, end - row, tile_.cols};
      if (tiny_[row]) {
        blocked_tile(problem_, part, kVectorLevel);
      } else {
        finish_tile(problem_, part, sums_.data() + row * pitch_, pitch_, kVectorLevel);
      }
      row = end;
    }
  }

  alignas(64) float wide_[kLanes][kScaleBlock];
  alignas(64) float partial_[kSide][kSide];
  bool tiny_[kMaxBlockedRows] = {};
  Span spans_[kSpans];
  int count_ = 0;  // Of `spans_`, which is the present stretch.
  const GemmProblem& problem_;
  OutputTile tile_;
  OperandRows x_;
  OperandRows w_;
  int blocks_;
  int pitch_;
  Lines<Slab> tokens_;  // By block, then by span.
  Lines<Slab> panel_;
  Floats sums_;
};

}  // namespace

[[gnu::target(NG_AMX), gnu::flatten]] void amx_tile(const GemmProblem& problem,
                                                    const OutputTile& tile) {
  AmxTile(problem, tile).compute();
}

}  // namespace ng::cpu

#endif  // NG_AMX
