// How the threaded GEMM reads its operands: a span of K at a time, in place wherever it can.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/block_scales.hpp"
#include "core/gemm_problem.hpp"
#include "core/nvfp4.hpp"
#include "core/output_tile.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {

// A part of K over which no block scale changes.
struct Span {
  int64_t start = 0;
  int length = 0;
  int depth = 0;  // The length in whole chunks of any level. What is added counts as zeros.
};

inline Span span_at(const GemmProblem& problem, int64_t start) {
  const int length = piece_length(problem.k, start, scale_span(problem));
  return {start, length, problem.scaling == Scaling::kNvfp4 ? 128 : round_up(length, 64)};
}

// A row's codes from some k on, and if they are E2M1 their scales.
struct Codes {
  const uint8_t* bytes = nullptr;
  ScaleWords scales;
};

// Room for a span that cannot be read in place.
struct SpanCopy {
  uint8_t bytes[kScaleBlock * 2];
  uint8_t scales[kScaleBlock / kNvfp4Block];
};

// The rows of x or w in one group.
class Operand {
 public:
  static Operand x(const GemmProblem& problem, int64_t group) {
    return {problem.x, problem.x_scale, problem.x_scale_layout, group};
  }
  static Operand w(const GemmProblem& problem, int64_t group) {
    return {problem.w, problem.w_scale, problem.w_scale_layout, group};
  }

  ng_dtype dtype() const { return codes_.dtype; }
  int64_t row_bytes() const { return codes_.row_stride * element_bytes(dtype()); }
  int64_t bytes_of(int64_t length) const {
    return dtype() == NG_UINT8 ? length / 2 : length * element_bytes(dtype());
  }

  bool has_in_place(Span span) const { return codes_.col_stride == 1 && span.length == span.depth; }

  Codes read(int64_t row, Span span, SpanCopy& spare) const {
    return has_in_place(span) ? locate(row, span.start) : copy(row, span, spare);
  }

  // The first code is there whatever the strides.
  Codes locate(int64_t row, int64_t start) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(codes_.data) +
                           codes_.offset(group_, row, 0) * element_bytes(dtype()) +
                           bytes_of(start) * codes_.col_stride;
    if (dtype() != NG_UINT8) return {bytes, {}};
    return {bytes,
            {scale_address(scales_, layout_, group_, row, start / kNvfp4Block),
             scale_offset(layout_, 0, 0, 4)}};
  }

 private:
  Operand(const Matrix& codes, const Matrix& scales, ScaleLayout layout, int64_t group)
      : codes_(codes), scales_(scales), layout_(layout), group_(group) {}

  Codes copy(int64_t row, Span span, SpanCopy& spare) const;

  Matrix codes_;
  Matrix scales_;
  ScaleLayout layout_;
  int64_t group_;
};

// The chunks of one format at one level. UINT8 stands for pairs of E2M1.
template <class Isa, ng_dtype kDtype>
struct Chunk {
  static constexpr int kBits = kDtype == NG_UINT8 ? 4 : 8 * element_bytes(kDtype);
  static constexpr int kVectors = 32 / kBits;
  static constexpr int kLength = kVectors * Isa::kLanes;

  // Widens the chunk that starts `k` elements into `codes`.
  NG_INLINE static void widen(const Codes& codes, uint64_t k,
                              typename Isa::Vector (&to)[kVectors]) {
    const uint8_t* bytes = codes.bytes + k * kBits / 8;
    if constexpr (kDtype == NG_FLOAT8_E4M3) {
      Isa::widen_e4m3(bytes, to);
    } else if constexpr (kDtype == NG_BFLOAT16) {
      Isa::widen_bf16(bytes, to);
    } else if constexpr (kDtype == NG_FLOAT16) {
      Isa::widen_f16(bytes, to);
    } else {
      const auto [first, step] = codes.scales;
      const uint64_t scale = k / kNvfp4Block;
      Isa::widen_e2m1(bytes, {first + scale / 4 * step + (kLength < 64 ? scale % 4 : 0), step}, to);
    }
  }
};

// Calls `body` with a constant for the operand's type.
template <class Body>
NG_INLINE void with_dtype(const Operand& operand, const Body& body) {
  switch (operand.dtype()) {
    case NG_FLOAT8_E4M3:
      return body(std::integral_constant<ng_dtype, NG_FLOAT8_E4M3>{});
    case NG_BFLOAT16:
      return body(std::integral_constant<ng_dtype, NG_BFLOAT16>{});
    case NG_FLOAT16:
      return body(std::integral_constant<ng_dtype, NG_FLOAT16>{});
    default:
      return body(std::integral_constant<ng_dtype, NG_UINT8>{});
  }
}

// Rows [first, first + count) of an operand, and where their FP32 values go.
struct WideRows {
  int64_t first = 0;
  int count = 0;
  float* to = nullptr;
  int64_t pitch = kScaleBlock;
};

// Widens a span of w, as `Chunk::widen` does.
void widen_weights(const Operand& w, Span span, const WideRows& rows, Level level);

// Widens a span of x to match: in the order of w's chunks, and making up for the level's E4M3 unit.
void widen_activations(const Operand& x, const Operand& w, Span span, const WideRows& rows,
                       Level level);

// A span's block scales for `count` rows of w from `row`. What is left of `to` gets the first's.
NG_INLINE void load_w_scales(const GemmProblem& problem, int64_t group, int64_t row, int count,
                             Span span, std::span<float> to) {
  const bool shared = problem.w_scale_row(row) == problem.w_scale_row(row + count - 1);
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
