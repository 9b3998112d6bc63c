// The CPU GEMM's loop for few tokens, which is bound by reading the weights.
//
// The tokens are widened once. A few rows of weights then stream past them from end to end, and are
// widened in registers. Vector lanes lie along K, and are added up when the row ends. Every element
// is summed in the same order, whatever rows and columns surround it.
#include <algorithm>
#include <vector>

#include "cpu/gemm_operand.hpp"
#include "cpu/gemm_tile.hpp"

namespace ng::cpu {
namespace {

// A register block is at most this many tokens by this many rows of weights.
constexpr int kBlock = 4;

class StreamTile {
 public:
  StreamTile(const GemmProblem& problem, const OutputTile& tile, Level level)
      : problem_(problem),
        tile_(tile),
        w_(problem.w, tile.group),
        step_(scale_span(problem)),
        spans_(ceil_div(problem.k, step_)),
        slot_(span_depth(problem, step_)),
        // The odd line keeps the tokens out of each other's cache sets.
        x_pitch_(spans_ * slot_ + 16),
        x_(tile.rows * x_pitch_),
        x_scales_(static_cast<size_t>(spans_ * tile.rows)),
        w_scales_(static_cast<size_t>(spans_ * kBlock), 1),
        row_runs_(has_runs(w_.format()) ? (problem.k + kScaleBlock) / kSmallBlock : 0),
        runs_(static_cast<size_t>(kBlock * row_runs_)) {
    const OperandRows x(problem.x, tile.group);
    float* scale = x_scales_.data();
    for (int64_t start = 0; start < problem.k; start += step_) {
      const WideRows rows{tile.row, tile.rows, x_.data() + start / step_ * slot_, x_pitch_};
      widen_activations(x, w_, span_at(problem, start), rows, level);
      for (int row = 0; row < tile.rows; ++row) {
        *scale++ = x_block_scale(problem, tile.group, tile.row + row, start);
      }
    }
  }

  const OperandRows& weights() const { return w_; }
  float* sums() { return sums_[0]; }

  // Takes up the next rows of weights. Past the tile's edge, its last row stands in.
  void move_to(int col) {
    const int64_t earlier_scale_row = col == 0 ? -1 : problem_.w.scale_row(w_rows_[0]);
    col_ = col;
    for (int j = 0; j < kBlock; ++j) w_rows_[j] = tile_.col + std::min(col + j, tile_.cols - 1);
    for (int j = 0; j < kBlock && row_runs_ != 0; ++j) {
      w_.read_runs(w_rows_[j], 0, std::span(&runs_[j * row_runs_], problem_.k / kSmallBlock));
    }
    if (!problem_.w.format.scales_spans() ||
        problem_.w.scale_row(w_rows_[kBlock - 1]) == earlier_scale_row) {
      return;
    }
    float* scale = w_scales_.data();
    for (int64_t start = 0; start < problem_.k; start += step_) {
      for (const int64_t row : w_rows_) *scale++ = w_block_scale(problem_, tile_.group, row, start);
    }
  }

  // Sums kTokens tokens from `row` with kCols of the present weights from `first`.
  template <class Isa, Format kFormat, int kTokens, int kCols>
  NG_INLINE void sum_block(int row, int first) {
    typename Isa::Vector totals[kTokens][kCols] = {};
    SpanCopy spare[kCols];
    for (int64_t index = 0; index < spans_;) {
      // All whole spans are one run if they can be read in place.
      const Span span = span_at(problem_, index * step_);
      const bool whole = w_.has_in_place(span) && span.length == step_;
      const int64_t end = whole ? problem_.k / step_ : index + 1;
      Codes codes[kCols];
      for (int j = 0; j < kCols; ++j) {
        codes[j] = w_.read(w_rows_[first + j], span, spare[j]);
        if constexpr (has_runs(kFormat)) {
          codes[j].runs = &runs_[(first + j) * row_runs_ + span.start / kSmallBlock];
        }
      }
      const float* x = x_.data() + row * x_pitch_ + index * slot_;
      for (uint64_t k = 0; index < end; ++index, k += span.depth) {
        add_span<Isa, kFormat>(codes, x, k, span.depth, &x_scales_[index * tile_.rows + row],
                               &w_scales_[index * kBlock + first], totals);
      }
    }
    for (int i = 0; i < kTokens; ++i) {
      for (int j = 0; j < kCols; ++j) sums_[row + i][col_ + first + j] = add_lanes(totals[i][j]);
    }
  }

 private:
  template <class Isa, Format kFormat, int kTokens, int kCols>
  NG_INLINE void add_span(const Codes (&codes)[kCols], const float* x, uint64_t start, int depth,
                          const float* x_scales, const float* w_scales,
                          typename Isa::Vector (&totals)[kTokens][kCols]) const {
    using Vector = typename Isa::Vector;
    using Piece = Chunk<Isa, kFormat>;
    const int64_t next_rows = kBlock * w_.row_bytes();
    Vector partial[kTokens][kCols] = {};
    for (uint64_t k = start; k < start + depth; k += Piece::kLength) {
#pragma GCC unroll 4
      for (int j = 0; j < kCols; ++j) {
        // The processor's own prefetcher stops at each page, and so at nearly each row.
        prefetch(codes[j].bytes + k * Piece::kBits / 8, next_rows);
        Vector weights[Piece::kVectors];
        Piece::widen(codes[j], k, weights);
#pragma GCC unroll 8
        for (int v = 0; v < Piece::kVectors; ++v) {
#pragma GCC unroll 4
          for (int i = 0; i < kTokens; ++i) {
            Vector token;
            load(token, x + i * x_pitch_ + k + v * Isa::kLanes);
            Isa::multiply_add(partial[i][j], weights[v], token);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTokens; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kCols; ++j) {
        if constexpr (kFormat.element == Element::kE4m3 || kFormat == formats::kMxfp4) {
          Vector scale;
          Isa::broadcast(scale, x_scales[i] * w_scales[j]);
          Isa::multiply_add(totals[i][j], scale, partial[i][j]);
        } else {
          totals[i][j] += partial[i][j];
        }
      }
    }
  }

  template <class Vector>
  NG_INLINE static float add_lanes(const Vector& vector) {
    using Quad = Vectors<4>::Vector;
    Quad quads[sizeof(Vector) / sizeof(Quad)];
    load(quads, &vector);
    Quad sum{};
    for (const Quad& quad : quads) sum += quad;
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }

  const GemmProblem& problem_;
  OutputTile tile_;
  OperandRows w_;
  int step_;
  int64_t spans_;
  int slot_;  // What a span takes of a widened token.
  int64_t x_pitch_;
  Floats x_;
  std::vector<float> x_scales_;  // By span, then by token.
  std::vector<float> w_scales_;  // By span, then by row of `w_rows_`.
  int64_t row_runs_;             // With room for the last span's padding.
  std::vector<Run> runs_;        // By row of `w_rows_`.
  int col_ = 0;
  int64_t w_rows_[kBlock] = {};
  float sums_[kMaxStreamRows][kMaxTileCols];
};

template <Format kFormat, int kTokens>
void sum_tokens(StreamTile& work, int row, Level level) {
  with_level(level, [&](auto lanes) {
    // Only AVX-512 has the registers for a whole block.
    constexpr int kCols = lanes() == 16 || kTokens == 1 ? kBlock : kBlock / 2;
    for (int first = 0; first < kBlock; first += kCols) {
      work.sum_block<Vectors<lanes()>, kFormat, kTokens, kCols>(row, first);
    }
  });
}

}  // namespace

void stream_tile(const GemmProblem& problem, const OutputTile& tile, Level level) {
  static_assert(kMaxTileCols % kBlock == 0);
  StreamTile work(problem, tile, level);
  with_format(work.weights(), [&](auto format) {
    for (int col = 0; col < tile.cols; col += kBlock) {
      work.move_to(col);
      int row = 0;
      for (; row + 4 <= tile.rows; row += 4) sum_tokens<format(), 4>(work, row, level);
      for (; row + 2 <= tile.rows; row += 2) sum_tokens<format(), 2>(work, row, level);
      if (row < tile.rows) sum_tokens<format(), 1>(work, row, level);
    }
  });
  finish_tile(problem, tile, work.sums(), kMaxTileCols, level);
}

}  // namespace ng::cpu
