// The vectorised CPU GEMM.
//
// A thread computes a tile of the output, one span of K at a time. It widens the span of the tile's
// activations once, then that of the weights a panel of columns at a time, so that a panel stays in
// the L1 cache while all rows pass over it. Vector lanes are output columns: every element is
// summed in K order by the same instructions, wherever it lies and whatever surrounds it.
#include <cstring>
#include <memory>

#include "core/block_scales.hpp"
#include "core/epilogue.hpp"
#include "core/formats.hpp"
#include "core/output_tile.hpp"
#include "cpu/gemm.hpp"
#include "cpu/parallel.hpp"

// Code is compiled for an instruction set by being inlined into a function that targets it.
#define NG_INLINE [[gnu::always_inline]] inline

namespace ng::cpu {
namespace {

constexpr int kTileRows = 128;
constexpr int kTileCols = 128;
constexpr int kPanelCols = 32;

// A register block is kBlockRows by kBlockVectors: eight sums, which hide the latency of two FMA
// units and fit in sixteen registers.
constexpr int kBlockRows = 4;
constexpr int kBlockVectors = 2;

struct E4m3 {
  using Code = uint8_t;
  NG_INLINE static float widen(Code code) { return e4m3_to_float(code); }
};

// Rows and columns past the tile's edge hold zeros, up to a whole register block or panel.
struct alignas(64) Workspace {
  float sums[kTileCols / kPanelCols][kTileRows][kPanelCols];
  float x[kTileRows][kScaleBlock];
  float w[kScaleBlock][kPanelCols];
  float x_scale[kTileRows];
  float w_scale[kPanelCols];
};

struct Span {
  int64_t start;
  int length;
};

// A whole block of a row's codes from the span's start: in place if possible, or else copied into
// `spare` and filled up with zeros.
template <class Code>
NG_INLINE const Code* read_span(const Matrix& matrix, int64_t group, int64_t row, Span span,
                                Code (&spare)[kScaleBlock]) {
  const Code* codes = matrix.at<Code>(group, row, span.start);
  const int64_t stride = matrix.col_stride;
  if (stride == 1 && span.length == kScaleBlock) return codes;
  std::memset(spare, 0, sizeof spare);
  if (stride == 1) {
    std::memcpy(spare, codes, static_cast<size_t>(span.length) * sizeof(Code));
  } else {
    for (int k = 0; k < span.length; ++k) spare[k] = codes[k * stride];
  }
  return spare;
}

template <class Operand>
NG_INLINE void widen_activations(const GemmProblem& problem, const OutputTile& tile, Span span,
                                 Workspace& work) {
  typename Operand::Code spare[kScaleBlock];
  for (int row = 0; row < tile.rows; ++row) {
    const auto* codes = read_span(problem.x, tile.group, tile.row + row, span, spare);
    for (int k = 0; k < kScaleBlock; ++k) work.x[row][k] = Operand::widen(codes[k]);
    work.x_scale[row] = x_block_scale(problem, tile.group, tile.row + row, span.start);
  }
}

// Transposes 32-bit words rather than codes, and leaves it to vector shifts to take them apart.
template <class Operand>
NG_INLINE void widen_panel(const GemmProblem& problem, const OutputTile& tile, int first_col,
                           Span span, Workspace& work) {
  using Code = typename Operand::Code;
  constexpr int kCodeBytes = sizeof(Code);
  constexpr int kCodesPerWord = 4 / kCodeBytes;
  constexpr int kWords = kScaleBlock / kCodesPerWord;
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

  alignas(64) uint32_t words[kWords][kPanelCols];
  const int cols = piece_length(tile.cols, first_col, kPanelCols);
  if (cols < kPanelCols) {
    std::memset(words, 0, sizeof words);
    std::memset(work.w_scale, 0, sizeof work.w_scale);
  }
  Code spare[kScaleBlock];
  for (int col = 0; col < cols; ++col) {
    const int64_t w_row = tile.col + first_col + col;
    const Code* codes = read_span(problem.w, tile.group, w_row, span, spare);
    for (int word = 0; word < kWords; ++word, codes += kCodesPerWord) {
      std::memcpy(&words[word][col], codes, sizeof(uint32_t));
    }
    work.w_scale[col] = w_block_scale(problem, tile.group, w_row, span.start);
  }
  for (int k = 0; k < span.length; ++k) {
    const int shift = k % kCodesPerWord * kCodeBytes * 8;
    for (int col = 0; col < kPanelCols; ++col) {
      work.w[k][col] = Operand::widen(static_cast<Code>(words[k / kCodesPerWord][col] >> shift));
    }
  }
}

// Adds a span's scaled product to the register block at `row` and `col` of a panel.
template <int kLanes>
NG_INLINE void multiply_block(Workspace& work, int panel, int row, int col, int length) {
  using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
  Vector partial[kBlockVectors][kBlockRows] = {};
  for (int k = 0; k < length; ++k) {
#pragma GCC unroll 2
    for (int j = 0; j < kBlockVectors; ++j) {
      Vector w;
      std::memcpy(&w, &work.w[k][col + j * kLanes], sizeof w);
#pragma GCC unroll 4
      for (int i = 0; i < kBlockRows; ++i) partial[j][i] += work.x[row + i][k] * w;
    }
  }
#pragma GCC unroll 2
  for (int j = 0; j < kBlockVectors; ++j) {
    Vector w_scale;
    std::memcpy(&w_scale, &work.w_scale[col + j * kLanes], sizeof w_scale);
#pragma GCC unroll 4
    for (int i = 0; i < kBlockRows; ++i) {
      float* stored = &work.sums[panel][row + i][col + j * kLanes];
      Vector sum;
      std::memcpy(&sum, stored, sizeof sum);
      sum += work.x_scale[row + i] * w_scale * partial[j][i];
      std::memcpy(stored, &sum, sizeof sum);
    }
  }
}

template <class Operand, int kLanes>
NG_INLINE void sum_tile(const GemmProblem& problem, const OutputTile& tile, Workspace& work) {
  const int rows = round_up(tile.rows, kBlockRows);
  for (auto& panel : work.sums) std::memset(panel, 0, static_cast<size_t>(rows) * sizeof panel[0]);
  for (int row = tile.rows; row < rows; ++row) {
    std::memset(work.x[row], 0, sizeof work.x[row]);
    work.x_scale[row] = 0;
  }

  const int step = scale_span(problem);
  for (int64_t start = 0; start < problem.k; start += step) {
    const Span span{start, piece_length(problem.k, start, step)};
    widen_activations<Operand>(problem, tile, span, work);
    for (int panel = 0; panel * kPanelCols < tile.cols; ++panel) {
      widen_panel<Operand>(problem, tile, panel * kPanelCols, span, work);
      for (int row = 0; row < rows; row += kBlockRows) {
        for (int col = 0; col < kPanelCols; col += kBlockVectors * kLanes) {
          multiply_block<kLanes>(work, panel, row, col, span.length);
        }
      }
    }
  }
}

#ifdef __x86_64__
template <class Operand>
[[gnu::target("avx2,fma")]] void sum_tile_avx2(const GemmProblem& problem, const OutputTile& tile,
                                               Workspace& work) {
  sum_tile<Operand, 8>(problem, tile, work);
}

template <class Operand>
[[gnu::target("avx512f,avx512bw,avx512vl,fma")]] void sum_tile_avx512(const GemmProblem& problem,
                                                                      const OutputTile& tile,
                                                                      Workspace& work) {
  sum_tile<Operand, 16>(problem, tile, work);
}
#endif

template <class Operand>
void compute_tile(const GemmProblem& problem, const OutputTile& tile, InstructionSet instructions) {
  const auto work = std::make_unique_for_overwrite<Workspace>();
  switch (instructions) {
#ifdef __x86_64__
    case InstructionSet::kAvx512:
      sum_tile_avx512<Operand>(problem, tile, *work);
      break;
    case InstructionSet::kAvx2:
      sum_tile_avx2<Operand>(problem, tile, *work);
      break;
#endif
    default:
      sum_tile<Operand, 4>(problem, tile, *work);
  }
  for (int row = 0; row < tile.rows; ++row) {
    for (int col = 0; col < tile.cols; ++col) {
      finish_element(problem, tile.group, tile.row + row, tile.col + col,
                     work->sums[col / kPanelCols][row][col % kPanelCols]);
    }
  }
}

}  // namespace

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kBaseline;
}

void threaded_gemm(const GemmProblem& problem, int threads, InstructionSet instructions) {
  const DenseTiles<kTileRows, kTileCols> tiles{problem.m, problem.n};
  parallel_for(tiles.count(), threads,
               [&](int64_t index) { compute_tile<E4m3>(problem, tiles[index], instructions); });
}

}  // namespace ng::cpu
