// Where a row's scales and zero points are, for the kernels that scale the sum of each block of 32.
//
// Both reach shared memory in the aligned words of four bytes that every ScaleLayout keeps
// together. A stage of K has the words from that of its first block on.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/four_bit.hpp"
#include "cuda/ptx/bits.cuh"

namespace ng::decode {

struct Groups {
  int blocks = 0;      // In a row,
  int count = 0;       // and likewise the groups.
  int shift = 0;       // From a block to its group.
  int scale_size = 0;  // As a shift. A zero point's is 0.
  uint32_t scale_selector = 0;
  uint32_t zero_point_bits = 0;  // Of a pair that is read,
  uint32_t zero_point_base = 0;  // and what is added to them.
  bool is_f16 = false;

  constexpr bool has_zero_points() const { return zero_point_bits != 0; }

  constexpr int word_of(int block, int size) const { return block >> shift << size >> 2; }
  // The bytes of a row that the blocks before `end` need.
  constexpr int bytes_before(int end, int size) const {
    return std::min(((end - 1) >> shift) + 1, count) << size;
  }

  // A block's scale from its word, as `Decoder::scale` takes it. Past K, where the word may hold
  // anything, all its bits are 0.
  NG_HOST_DEVICE uint32_t scale(uint32_t word, int block) const {
    const uint32_t byte = block >> shift << scale_size & 3;
    return ptx::prmt(word, 0, block < blocks ? scale_selector + 0x1100 * byte : 0x4444);
  }

  // Likewise its zero point, in both halves.
  NG_HOST_DEVICE uint32_t zero_points(uint32_t word, int block) const {
    const uint32_t pair = ptx::prmt(word, 0, 0x0101 * (block >> shift & 3));
    return (pair & zero_point_bits) | zero_point_base;
  }
};

// Why `Groups` cannot describe the scales of weights with this K, or null.
inline const char* groups_refusal(const Operand& w, int64_t k) {
  if (!has_aligned_rows(as_bytes(w.scales), 4) ||
      (w.zero_points.present() && !has_aligned_rows(w.zero_points, 4))) {
    return "layout: the rows of w's scales and zero points must start at multiples of 4 bytes, as "
           "they do in the 128x4 layout";
  }
  if (w.scale_k() != k && !std::has_single_bit(static_cast<unsigned>(w.scale_k()))) {
    return "layout: a group must be a power of two, or the whole row";
  }
  // Two neighbouring blocks then have their scales in one word.
  const bool is_short =
      w.scales.dtype == NG_FLOAT32 && w.scale_k() == kSmallBlock && k > kSmallBlock;
  return is_short ? "layout: with FP32 scales, a group must be 64 or more" : nullptr;
}

inline Groups groups_of(const Operand& w, int64_t k) {
  const auto log2 = [](int value) { return std::countr_zero(static_cast<unsigned>(value)); };
  const bool has_zero_points = w.zero_points.present();
  return {.blocks = static_cast<int>(k / kSmallBlock),
          .count = static_cast<int>(k / w.scale_k()),
          .shift = w.scale_k() == k ? 26 : log2(w.scale_k() / kSmallBlock),
          .scale_size = log2(element_bytes(w.scales.dtype)),
          .scale_selector = w.scales.dtype == NG_FLOAT32 ? 0x3210U : 0x1044U,
          .zero_point_bits = has_zero_points ? 0x000F000FU : 0,
          .zero_point_base = has_zero_points ? 0 : kSymmetricZeroPoint * 0x10001U,
          .is_f16 = w.scales.dtype == NG_FLOAT16};
}

}  // namespace ng::decode
