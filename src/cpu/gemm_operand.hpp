// How the threaded GEMM reads its operands: a span of K at a time, in place wherever it can.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/block_scales.hpp"
#include "core/four_bit.hpp"
#include "core/gemm_problem.hpp"
#include "core/output_tile.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {

// A part of K over which no block scale changes.
struct Span {
  int64_t start = 0;
  int length = 0;
  int depth = 0;  // The length in whole chunks of any level. What is added counts as zeros.
};

inline int span_depth(const GemmProblem& problem, int length) {
  return problem.w.format.scales_elements() ? 128 : round_up(length, 64);
}

inline Span span_at(const GemmProblem& problem, int64_t start) {
  const int length = piece_length(problem.k, start, scale_span(problem));
  return {start, length, span_depth(problem, length)};
}

// What kSmallBlock elements of MXFP4 or INT4 share.
struct Run {
  float scale = 0;
  float zero_point = 0;
};

constexpr bool has_runs(const Format& format) {
  return format.packed() && format.scale_cols == kSmallBlock;
}

// A row's codes from some k on, with NVFP4's scales or else any runs.
struct Codes {
  const uint8_t* bytes = nullptr;
  ScaleWords scales;
  const Run* runs = nullptr;
};

// Room for a span that cannot be read in place.
struct SpanCopy {
  uint8_t bytes[kScaleBlock * 2];
  uint8_t scales[kScaleBlock / kNvfp4Block];
};

// The rows of x or w in one group.
class OperandRows {
 public:
  OperandRows(const Operand& operand, int64_t group)
      : operand_(operand), codes_(operand.codes), group_(group) {}

  const Format& format() const { return operand_.format; }
  int64_t row_bytes() const { return codes_.row_stride * element_bytes(codes_.dtype); }
  int64_t bytes_of(int64_t length) const { return length * format().bits() >> 3; }

  bool has_in_place(Span span) const { return codes_.col_stride == 1 && span.length == span.depth; }

  Codes read(int64_t row, Span span, SpanCopy& spare) const {
    return has_in_place(span) ? locate(row, span.start) : copy(row, span, spare);
  }

  // The first code is there whatever the strides.
  Codes locate(int64_t row, int64_t start) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(codes_.data) +
                           codes_.offset(group_, row, 0) * element_bytes(codes_.dtype) +
                           bytes_of(start) * codes_.col_stride;
    if (format().scale_type != ScaleType::kUe4m3) return {bytes, {}};
    return {bytes, words_of(operand_.scales, row, start / kNvfp4Block)};
  }

  // Those of a row from element `start` on, none of which may lie past K.
  void read_runs(int64_t row, int64_t start, std::span<Run> runs) const;

 private:
  Codes copy(int64_t row, Span span, SpanCopy& spare) const;

  ScaleWords words_of(const Matrix& bytes, int64_t row, int64_t col) const {
    return {scale_address(bytes, operand_.scale_layout, group_, row, col),
            scale_offset(operand_.scale_layout, 0, 0, 4)};
  }

  const Operand& operand_;
  Matrix codes_;
  int64_t group_;
};

// The chunks of one format at one level.
template <class Isa, Format kFormat>
struct Chunk {
  static constexpr Element kElement = kFormat.element;
  static constexpr int kBits = bits_of(kElement);
  static constexpr int kVectors = 32 / kBits;
  static constexpr int kLength = kVectors * Isa::kLanes;

  // Widens the chunk that starts `k` elements into `codes`.
  NG_INLINE static void widen(const Codes& codes, uint64_t k,
                              typename Isa::Vector (&to)[kVectors]) {
    const uint8_t* bytes = codes.bytes + k * kBits / 8;
    if constexpr (kElement == Element::kE4m3) {
      Isa::widen_e4m3(bytes, to);
    } else if constexpr (kElement == Element::kBf16) {
      Isa::widen_bf16(bytes, to);
    } else if constexpr (kElement == Element::kF16) {
      Isa::widen_f16(bytes, to);
    } else if constexpr (has_runs(kFormat)) {
      widen_runs(bytes, codes.runs + k / kSmallBlock, to,
                 std::make_integer_sequence<int, Isa::kLanes>{});
    } else {
      const auto [first, step] = codes.scales;
      const uint64_t scale = k / kNvfp4Block;
      Isa::widen_e2m1(bytes, {first + scale / 4 * step + (kLength < 64 ? scale % 4 : 0), step}, to);
    }
  }

 private:
  // A lane has a word of codes, and so a quarter of a run.
  template <int... kLane>
  NG_INLINE static void widen_runs(const uint8_t* bytes, const Run* runs,
                                   typename Isa::Vector (&to)[kVectors],
                                   std::integer_sequence<int, kLane...> /*lanes*/) {
    using Vector = typename Isa::Vector;
    const Vector scale{runs[kLane / 4].scale...};
    if constexpr (kElement == Element::kE2m1) {
      static constexpr uint8_t kOnes[] = {0x38, 0x38, 0x38, 0x38};
      Isa::widen_e2m1(bytes, {kOnes, 0}, to);
    } else {
      const Vector zero_point{runs[kLane / 4].zero_point...};
      decltype(scale < zero_point) words;
      load(words, bytes);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        to[j] = __builtin_convertvector(words >> 4 * j & 15, Vector) - zero_point;
      }
    }
#pragma GCC unroll 8
    for (Vector& values : to) values *= scale;
  }
};

template <Format kFormat>
using FormatConstant = std::integral_constant<Format, kFormat>;

// Calls `body` with a constant for the operand's format. One stands for all of FP8.
template <class Body>
NG_INLINE void with_format(const OperandRows& operand, const Body& body) {
  const Format& format = operand.format();
  if (format.element == Element::kE4m3) return body(FormatConstant<formats::kFp8Row>{});
  if (format == formats::kBf16) return body(FormatConstant<formats::kBf16>{});
  if (format == formats::kF16) return body(FormatConstant<formats::kF16>{});
  if (format == formats::kMxfp4) return body(FormatConstant<formats::kMxfp4>{});
  if (format == formats::kInt4) return body(FormatConstant<formats::kInt4>{});
  return body(FormatConstant<formats::kNvfp4>{});
}

// Rows [first, first + count) of an operand, and where their FP32 values go.
struct WideRows {
  int64_t first = 0;
  int count = 0;
  float* to = nullptr;
  int64_t pitch = kScaleBlock;
};

// Widens a span of w, as `Chunk::widen` does.
void widen_weights(const OperandRows& w, Span span, const WideRows& rows, Level level);

// Widens a span of x to match: in the order of w's chunks, and making up for the level's E4M3 unit.
void widen_activations(const OperandRows& x, const OperandRows& w, Span span, const WideRows& rows,
                       Level level);

// A span's block scales for `count` rows of w from `row`. What is left of `to` gets the first's.
NG_INLINE void load_w_scales(const GemmProblem& problem, int64_t group, int64_t row, int count,
                             Span span, std::span<float> to) {
  const bool shared = !problem.w.format.scales_spans() ||
                      problem.w.scale_row(row) == problem.w.scale_row(row + count - 1);
  std::ranges::fill(to, w_block_scale(problem, group, row, span.start));
  for (int j = 1; j < count && !shared; ++j) {
    to[j] = w_block_scale(problem, group, row + j, span.start);
  }
}

// Starts a line on its way to the L2 cache. It need not exist.
NG_INLINE void prefetch(const uint8_t* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the operand.
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

}  // namespace ng::cpu
