#include "cpu/gemm_operand.hpp"

#include <algorithm>
#include <cstring>

namespace ng::cpu {
namespace {

template <class Isa, Format kFormat>
NG_INLINE void widen_rows(const OperandRows& operand, Span span, const WideRows& rows,
                          float factor) {
  using Piece = Chunk<Isa, kFormat>;
  SpanCopy spare;
  for (int row = 0; row < rows.count; ++row) {
    Codes codes = operand.read(rows.first + row, span, spare);
    Run runs[kScaleBlock / kSmallBlock];
    if constexpr (has_runs(kFormat)) {
      operand.read_runs(rows.first + row, span.start, std::span(runs, span.length / kSmallBlock));
      codes.runs = runs;
    }
    float* to = rows.to + row * rows.pitch;
    for (int k = 0; k < span.depth; k += Piece::kLength) {
      typename Isa::Vector values[Piece::kVectors];
      Piece::widen(codes, k, values);
#pragma GCC unroll 8
      for (int i = 0; i < Piece::kVectors; ++i) {
        if (kFormat.element == Element::kE4m3 && factor != 1) values[i] *= factor;
        store(to + k + i * Isa::kLanes, values[i]);
      }
    }
  }
}

template <class Isa>
NG_INLINE void widen_any(const OperandRows& operand, Span span, const WideRows& rows,
                         float factor) {
  with_format(operand, [&](auto format) NG_INLINE_LAMBDA {
    widen_rows<Isa, format()>(operand, span, rows, factor);
  });
}

// The vector levels leave E4M3 in an order of their own, which 4-bit weights do not share.
void widen_e4m3_in_order(const OperandRows& x, Span span, const WideRows& rows) {
  SpanCopy spare;
  for (int row = 0; row < rows.count; ++row) {
    const uint8_t* codes = x.read(rows.first + row, span, spare).bytes;
    std::transform(codes, codes + span.depth, rows.to + row * rows.pitch, e4m3_to_float);
  }
}

template <class Isa>
NG_INLINE void reorder_like_nibbles(Span span, const WideRows& rows) {
  using Piece = Chunk<Isa, formats::kNvfp4>;
  for (int row = 0; row < rows.count; ++row) {
    for (int k = 0; k < span.depth; k += Piece::kLength) {
      typename Isa::Vector values[Piece::kVectors];
      load(values, rows.to + row * rows.pitch + k);
      transpose(values);
      store(rows.to + row * rows.pitch + k, values);
    }
  }
}

template <class Code>
void gather(const uint8_t* from, int64_t stride, int64_t bytes, uint8_t* to) {
  constexpr int64_t kSize = sizeof(Code);
  for (int64_t at = 0; at < bytes; at += kSize) std::memcpy(to + at, from + at * stride, kSize);
}

}  // namespace

Codes OperandRows::copy(int64_t row, Span span, SpanCopy& spare) const {
  const auto [bytes, scales, runs] = locate(row, span.start);
  spare = {};
  if (codes_.col_stride == 1) {
    std::memcpy(spare.bytes, bytes, static_cast<size_t>(bytes_of(span.length)));
  } else if (format().bits() == 16) {
    gather<uint16_t>(bytes, codes_.col_stride, bytes_of(span.length), spare.bytes);
  } else {
    gather<uint8_t>(bytes, codes_.col_stride, bytes_of(span.length), spare.bytes);
  }
  if (format() == formats::kNvfp4) {
    for (int i = 0; i < std::min(span.length, kScaleBlock) / kNvfp4Block; ++i) {
      spare.scales[i] = scales.first[i / 4 * scales.step + i % 4];
    }
  }
  return {spare.bytes, {spare.scales, 4}};
}

void OperandRows::read_runs(int64_t row, int64_t start, std::span<Run> runs) const {
  const auto byte = [](ScaleWords words, uint64_t index) {
    return words.first + static_cast<int64_t>(index / 4) * words.step + index % 4;
  };
  const ScaleWords scales = words_of(as_bytes(operand_.scales), row, 0);
  auto index = static_cast<uint32_t>(start) / operand_.scale_k();
  if (format() == formats::kMxfp4) {
    for (Run& run : runs) run.scale = ue8m0_to_float(*byte(scales, index++));
    return;
  }
  const bool symmetric = !operand_.zero_points.present();
  const ScaleWords zeros = symmetric ? ScaleWords{} : words_of(operand_.zero_points, row, 0);
  const ng_dtype dtype = operand_.scales.dtype;
  int64_t k = start;
  for (auto run = runs.begin(); run != runs.end(); ++index) {
    const float scale = float_at(byte(scales, uint64_t{index} * element_bytes(dtype)), dtype);
    const int zero_point = symmetric ? kSymmetricZeroPoint : *byte(zeros, index) & 15;
    const Run shared{scale, static_cast<float>(zero_point)};
    const int64_t end = (int64_t{index} + 1) * operand_.group_size;
    for (; k < end && run != runs.end(); k += kSmallBlock) *run++ = shared;
  }
}

void widen_weights(const OperandRows& w, Span span, const WideRows& rows, Level level) {
  with_level(level, [&](auto lanes) { widen_any<Vectors<lanes()>>(w, span, rows, 1); });
}

void widen_activations(const OperandRows& x, const OperandRows& w, Span span, const WideRows& rows,
                       Level level) {
  with_level(level, [&](auto lanes) {
    using Isa = Vectors<lanes()>;
    if (w.format().packed() && x.format().element == Element::kE4m3) {
      widen_e4m3_in_order(x, span, rows);
    } else {
      widen_any<Isa>(x, span, rows, 1 / (Isa::kE4m3Unit * Isa::kE4m3Unit));
    }
    if (w.format().packed() && !x.format().packed()) reorder_like_nibbles<Isa>(span, rows);
  });
}

}  // namespace ng::cpu
