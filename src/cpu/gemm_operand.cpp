#include "cpu/gemm_operand.hpp"

#include <algorithm>
#include <cstring>

namespace ng::cpu {
namespace {

template <class Isa, Element kElement>
NG_INLINE void widen_rows(const OperandRows& operand, Span span, const WideRows& rows,
                          float factor) {
  using Piece = Chunk<Isa, kElement>;
  SpanCopy spare;
  for (int row = 0; row < rows.count; ++row) {
    const Codes codes = operand.read(rows.first + row, span, spare);
    float* to = rows.to + row * rows.pitch;
    for (int k = 0; k < span.depth; k += Piece::kLength) {
      typename Isa::Vector values[Piece::kVectors];
      Piece::widen(codes, k, values);
#pragma GCC unroll 8
      for (int i = 0; i < Piece::kVectors; ++i) {
        if (kElement == Element::kE4m3 && factor != 1) values[i] *= factor;
        store(to + k + i * Isa::kLanes, values[i]);
      }
    }
  }
}

template <class Isa>
NG_INLINE void widen_any(const OperandRows& operand, Span span, const WideRows& rows,
                         float factor) {
  with_element(operand, [&](auto element) NG_INLINE_LAMBDA {
    widen_rows<Isa, element()>(operand, span, rows, factor);
  });
}

template <class Isa>
NG_INLINE void reorder_like_e2m1(Span span, const WideRows& rows) {
  using Piece = Chunk<Isa, Element::kE2m1>;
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
  const auto [bytes, scales] = locate(row, span.start);
  spare = {};
  if (codes_.col_stride == 1) {
    std::memcpy(spare.bytes, bytes, static_cast<size_t>(bytes_of(span.length)));
  } else if (bits_of(element_) == 16) {
    gather<uint16_t>(bytes, codes_.col_stride, bytes_of(span.length), spare.bytes);
  } else {
    gather<uint8_t>(bytes, codes_.col_stride, bytes_of(span.length), spare.bytes);
  }
  if (element() == Element::kE2m1) {
    for (int i = 0; i < std::min(span.length, kScaleBlock) / kNvfp4Block; ++i) {
      spare.scales[i] = scales.first[i / 4 * scales.step + i % 4];
    }
  }
  return {spare.bytes, {spare.scales, 4}};
}

void widen_weights(const OperandRows& w, Span span, const WideRows& rows, Level level) {
  with_level(level, [&](auto lanes) { widen_any<Vectors<lanes()>>(w, span, rows, 1); });
}

void widen_activations(const OperandRows& x, const OperandRows& w, Span span, const WideRows& rows,
                       Level level) {
  with_level(level, [&](auto lanes) {
    using Isa = Vectors<lanes()>;
    widen_any<Isa>(x, span, rows, 1 / (Isa::kE4m3Unit * Isa::kE4m3Unit));
    if (x.element() != w.element()) reorder_like_e2m1<Isa>(span, rows);
  });
}

}  // namespace ng::cpu
