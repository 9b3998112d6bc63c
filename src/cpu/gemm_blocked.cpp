// The CPU GEMM's loop for many tokens, which is bound by multiplication.
//
// For each span of K it widens the tile's activations once, and then its weights a panel of columns
// at a time, transposed. A panel stays in the L1 cache while all rows pass over it. Vector lanes
// are output columns, so every element is summed in the same order, whatever surrounds it.
#include <algorithm>

#include "cpu/gemm_operand.hpp"
#include "cpu/gemm_tile.hpp"

namespace ng::cpu {
namespace {

// Multiplies FP32 values, one to a word.
template <int kLanes>
struct Singles : Vectors<kLanes> {
  using typename Vectors<kLanes>::Vector;
  static constexpr int kPerWord = 1;

  NG_INLINE static void pack(const WideRows& /*rows*/, int /*depth*/) {}

  NG_INLINE static void accumulate(Vector& sum, const Vector& a, const Vector& b) {
    Vectors<kLanes>::multiply_add(sum, a, b);
  }
};

#ifdef __x86_64__
// Multiplies BF16 values, two to a word. Widened E4M3 and E2M1 are exact in BF16, and neither they
// nor their sums can be subnormal, which the instruction would flush.
struct Pairs : Vectors<16> {
  static constexpr int kPerWord = 2;

  NG_INLINE static void pack(const WideRows& rows, int depth) {
    using Words [[gnu::vector_size(64)]] = uint32_t;
    for (int row = 0; row < rows.count; ++row) {
      float* values = rows.to + row * rows.pitch;
      for (int k = 0; k < depth; k += 2 * kLanes) {
        Words low;
        Words high;
        load(low, values + k);
        load(high, values + k + kLanes);
        store(values + k / 2, Words(low >> 16 | (high & 0xFFFF0000)));
      }
    }
  }

  [[gnu::target(NG_AVX512_BF16)]] static void accumulate(Vector& sum, const Vector& a,
                                                         const Vector& b) {
    sum = _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
#endif

template <class Isa>
class BlockedTile {
  using Vector = typename Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;
  // The sums of a register block, its weights and one activation fill the registers.
  static constexpr int kBlockRows = kLanes == 16 ? 8 : 4;
  static constexpr int kBlockVectors = kLanes == 4 ? 2 : 3;
  static constexpr int kPanelCols = kBlockVectors * kLanes;
  static_assert(kBlockedColStep % kPanelCols == 0 && kMaxBlockedRows % kBlockRows == 0);

 public:
  BlockedTile(const GemmProblem& problem, const OutputTile& tile, Level level)
      : problem_(problem),
        tile_(tile),
        level_(level),
        x_(problem.x, tile.group),
        w_(problem.w, tile.group),
        rows_(round_up(tile.rows, kBlockRows)),
        pitch_(round_up(tile.cols, kPanelCols)),
        tokens_(rows_ * kScaleBlock),
        sums_(rows_ * pitch_) {}

  NG_INLINE void compute() {
    std::fill_n(sums_.data(), rows_ * pitch_, 0.0F);
    std::fill(tokens_.data() + tile_.rows * kScaleBlock, tokens_.data() + rows_ * kScaleBlock,
              0.0F);
    for (int64_t start = 0; start < problem_.k; start += scale_span(problem_)) {
      const Span span = span_at(problem_, start);
      widen_tokens(span);
      for (int col = 0; col < tile_.cols; col += kPanelCols) {
        widen_panel(span, col);
        multiply_panel(span, col);
      }
    }
    finish_tile(problem_, tile_, sums_.data(), pitch_, level_);
  }

 private:
  NG_INLINE void widen_tokens(Span span) {
    const WideRows rows{tile_.row, tile_.rows, tokens_.data()};
    widen_activations(x_, w_, span, rows, level_);
    Isa::pack(rows, span.depth);
    for (int row = 0; row < tile_.rows; ++row) {
      x_scales_[row] = x_block_scale(problem_, tile_.group, tile_.row + row, span.start);
    }
  }

  NG_INLINE void widen_panel(Span span, int col) {
    alignas(64) float wide[kLanes][kScaleBlock];
    for (int first = 0; first < kPanelCols; first += kLanes) {
      const WideRows rows{tile_.col + col + first, std::clamp(tile_.cols - col - first, 0, +kLanes),
                          wide[0]};
      widen_weights(w_, span, rows, level_);
      for (int row = rows.count; row < kLanes; ++row) std::ranges::fill(wide[row], 0.0F);
      Isa::pack(rows, span.depth);
      for (int k = 0; k < span.depth / Isa::kPerWord; k += kLanes) {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) load(square[i], &wide[i][k]);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(&panel_[k + i][first], square[i]);
      }
    }
    const int cols = piece_length(tile_.cols, col, kPanelCols);
    load_w_scales(problem_, tile_.group, tile_.col + col, cols, span, w_scales_);
  }

  // Meanwhile it fetches the next panel's codes, a few rows with each register block.
  NG_INLINE void multiply_panel(Span span, int col) {
    const bool last = col + kPanelCols >= tile_.cols;
    const uint8_t* codes = w_.locate(tile_.col + (last ? 0 : col + kPanelCols), span.start).bytes;
    const int64_t bytes = w_.bytes_of(span.depth);
    const int share = ceil_div(kPanelCols * kBlockRows, rows_);
    for (int row = 0, fetched = 0; row < rows_; row += kBlockRows) {
      for (const int end = std::min(fetched + share, +kPanelCols); fetched < end; ++fetched) {
        for (int64_t at = 0; at < bytes; at += 64) {
          prefetch(codes, fetched * w_.row_bytes() + at + (last ? bytes : 0));
        }
      }
      multiply_block(row, col, span.depth / Isa::kPerWord);
    }
  }

  NG_INLINE void multiply_block(int row, int col, int words) {
    const float* tokens = tokens_.data() + row * kScaleBlock;
    Vector partial[kBlockRows][kBlockVectors] = {};
#pragma GCC unroll 2
    for (int k = 0; k < words; ++k) {
      Vector weights[kBlockVectors];
#pragma GCC unroll 3
      for (int j = 0; j < kBlockVectors; ++j) load(weights[j], &panel_[k][j * kLanes]);
#pragma GCC unroll 8
      for (int i = 0; i < kBlockRows; ++i) {
        Vector token;
        Isa::broadcast(token, tokens[i * kScaleBlock + k]);
#pragma GCC unroll 3
        for (int j = 0; j < kBlockVectors; ++j) Isa::accumulate(partial[i][j], token, weights[j]);
      }
    }
    float* sums = sums_.data() + row * pitch_ + col;
#pragma GCC unroll 8
    for (int i = 0; i < kBlockRows; ++i, sums += pitch_) {
      Vector x_scale;
      Isa::broadcast(x_scale, x_scales_[row + i]);
#pragma GCC unroll 3
      for (int j = 0; j < kBlockVectors; ++j) {
        Vector scale;
        Vector sum;
        load(scale, &w_scales_[j * kLanes]);
        load(sum, sums + j * kLanes);
        scale *= x_scale;
        Isa::multiply_add(sum, scale, partial[i][j]);
        store(sums + j * kLanes, sum);
      }
    }
  }

  // Rows and columns past the tile's edge hold zeros, up to a whole register block.
  alignas(64) float panel_[kScaleBlock][kPanelCols];
  alignas(64) float w_scales_[kPanelCols];
  float x_scales_[kMaxBlockedRows] = {};
  const GemmProblem& problem_;
  OutputTile tile_;
  Level level_;
  OperandRows x_;
  OperandRows w_;
  int rows_;
  int pitch_;
  Floats tokens_;
  Floats sums_;
};

#ifdef __x86_64__
[[gnu::target(NG_AVX512_BF16), gnu::flatten]] void multiply_pairs(const GemmProblem& problem,
                                                                  const OutputTile& tile) {
  BlockedTile<Pairs>(problem, tile, Level::kAvx512).compute();
}
#endif

}  // namespace

void blocked_tile(const GemmProblem& problem, const OutputTile& tile, Level level) {
#ifdef NG_AMX
  if (level == Level::kAmx) return amx_tile(problem, tile);
#endif
#ifdef __x86_64__
  if (level == Level::kAvx512Bf16) return multiply_pairs(problem, tile);
#endif
  with_level(level,
             [&](auto lanes) { BlockedTile<Singles<lanes()>>(problem, tile, level).compute(); });
}

}  // namespace ng::cpu
