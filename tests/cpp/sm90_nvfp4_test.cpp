// The index arithmetic and the conversions of Hopper's NVFP4 loop.
#include <gtest/gtest.h>

#include <cstring>
#include <set>
#include <vector>

#include "cuda/sm90/nvfp4_layout.hpp"
#include "cuda/sm90/nvfp4_widen.hpp"

namespace ng::sm90::nvfp4 {
namespace {

template <ng_dtype kType>
float decode(uint32_t pair, int half) {
  const auto bits = static_cast<uint16_t>(pair >> 16 * half);
  return kType == NG_BFLOAT16 ? bf16_to_float(bits) : f16_to_float(bits);
}

template <ng_dtype kType>
float rounded(float value) {
  return decode<kType>(kType == NG_BFLOAT16 ? float_to_bf16(value) : float_to_f16(value), 0);
}

template <ng_dtype kType>
void expect_exact_widening() {
  for (uint32_t code = 0; code < 16; ++code) {
    for (int place = 0; place < 8; ++place) {
      const uint32_t word = ~(code * 0x11111111) ^ 0xFU << 4 * place;
      const float apart = decode<kType>(widen_apart<kType>(word, place % 4), place / 4);
      const uint32_t together = portable::widen_e2m1<kType == NG_BFLOAT16>(word, place / 2);
      ASSERT_EQ(apart, decode<kType>(together, place % 2));
      for (uint8_t scale = 0; scale < 0x7F; ++scale) {
        const float raised = rounded<kType>(nvfp4_scale_to_float(scale) * scale_gain(kType));
        ASSERT_EQ(rounded<kType>(apart * raised) * deficit(kType),
                  e2m1_to_float(code) * nvfp4_scale_to_float(scale))
            << "code " << code << " in place " << place << " under scale " << int{scale};
      }
    }
  }
}

TEST(Sm90Nvfp4, AllCodesUnderAllScalesAreExact) {
  expect_exact_widening<NG_BFLOAT16>();
  expect_exact_widening<NG_FLOAT16>();
}

TEST(Sm90Nvfp4, ALaneGathersItsByteOfEachWord) {
  const uint32_t words[] = {0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C};
  for (int lane = 0; lane < 4; ++lane) {
    EXPECT_EQ(gather_bytes(words, lane), 0x0C080400U + 0x01010101U * lane);
  }
}

// Each element holds its own token and k, and is read back as wgmma would read it.
TEST(Sm90Nvfp4, PermutedTokensMeetTheirWeights) {
  constexpr Design kDesign = permuted(kBf16, 64);
  std::vector<uint16_t> slot(kDesign.slot_bytes() / 2, 0xFFFF);
  for (int thread = 0; thread < 32 * kDesign.token_warps(); ++thread) {
    const PermutedShare share(thread);
    for (int span = 0; span < kSpans; ++span) {
      const auto first = static_cast<uint32_t>(share.token * kStageK + share.first_k(span));
      uint32_t words[4];
      for (uint32_t i = 0; i < 4; ++i) words[i] = (first + 2 * i) * 0x10001 + 0x10000;
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t both = pair_apart(words, pair);
        std::memcpy(&slot.at(share.chunk_offset(kDesign.span_bytes(), pair) / 2 + 2 * span), &both,
                    4);
      }
    }
  }
  for (int token = 0; token < kDesign.shape.tokens; ++token) {
    for (int column = 0; column < kStageK; ++column) {
      const int step = column / 16;
      const int lane = column % 8 / 2;
      const int pair = step % 2 * 2 + column / 8 % 2;
      const int k = lane * kSpanK + step / 2 * 8 + pair + column % 2 * 4;
      const uint32_t offset =
          column / kSpanK * kDesign.span_bytes() + swizzled_offset(token, column % kSpanK * 2);
      ASSERT_EQ(slot.at(offset / 2), token * kStageK + k) << "column " << column;
    }
  }
}

// Copies one stage as the loader does, with each byte standing for its offset in memory.
void expect_scales_arrive(const GemmProblem& problem, const Design& design, int first_row,
                          int stage) {
  const ScaleLayout layout = problem.w_scale_layout;
  const int64_t pitch = problem.w_scale.row_stride;
  const auto cols = static_cast<int>(problem.k / kNvfp4Block);
  const int64_t size =
      (padded_scale_rows(layout, problem.n) - 1) * pitch + padded_scale_cols(layout, cols);
  const ScaleCopy copy(problem, first_row);
  std::vector<int64_t> shared(design.stage_bytes() - design.code_bytes(), -1);
  for (int piece = 0; piece < copy.pieces(design.shape.rows); ++piece) {
    for (int i = 0; i < std::min(16, copy.bytes(piece, stage)); ++i) {
      ASSERT_LT(copy.source(piece, stage) + i, size);
      shared.at(16 * piece + i) = copy.source(piece, stage) + i;
    }
  }
  for (int row = 0; row < design.shape.rows; ++row) {
    for (int i = 0; i < kStageScales; ++i) {
      const int col = stage * kStageScales + i;
      const int64_t found = shared.at(copy.word_offset(row, i / 4) + i % 4);
      ASSERT_EQ(scale_mask(cols - col / 4 * 4) >> i % 4 * 8 & 0xFF, col < cols ? 0x7FU : 0U);
      if (col < cols && first_row + row < problem.n) {
        ASSERT_EQ(found, scale_offset(layout, pitch, first_row + row, col));
      }
    }
  }
}

TEST(Sm90Nvfp4, ScalesArriveFromInsideTheirTensorInEveryLayout) {
  for (const ScaleLayout layout : {ScaleLayout::k128x4, ScaleLayout::k8x4, ScaleLayout::kLinear}) {
    for (const auto& [n, k] : {std::pair{1, 16}, {131, 464}, {600, 512}, {389, 800}}) {
      GemmProblem problem;
      problem.n = n;
      problem.k = k;
      problem.w_scale_layout = layout;
      problem.w_scale.row_stride = round_up(k / kNvfp4Block, 4);
      for (const Design& design : kDesigns) {
        for (int row = 0; row < n; row += design.shape.rows) {
          for (int stage = 0; stage * kStageK < k; ++stage) {
            expect_scales_arrive(problem, design, row, stage);
          }
        }
      }
    }
  }
}

// Matrix i of a store holds the rows 8 * (i % 2) on, and the tokens 8 * (i / 2) on.
TEST(Sm90Nvfp4, TransposedStoresFillTheOutputBox) {
  std::set<uint32_t> offsets;
  for (int thread = 0; thread < 128; ++thread) {
    for (int token = 0; token < 128; token += 16) {
      const int matrix = thread % 32 / 8;
      const uint32_t offset = output_offset(thread / 32, thread % 32, token);
      EXPECT_EQ(offset, swizzled_offset(token + matrix / 2 * 8 + thread % 8,
                                        2 * (thread / 32 * 16 + matrix % 2 * 8)));
      offsets.insert(offset);
    }
  }
  EXPECT_EQ(offsets.size(), 128U * 8);
}

TEST(Sm90Nvfp4, SwizzledTilesAreAligned) {
  for (const Design& design : kDesigns) {
    const SharedLayout layout = shared_layout(design, {.rows = design.shape.rows, .stages = 3});
    for (const int bytes : {design.token_ring(), design.span_bytes(), design.weight_ring(),
                            design.stage_bytes(), layout.output}) {
      EXPECT_EQ(bytes % 1024, 0);
    }
  }
}

}  // namespace
}  // namespace ng::sm90::nvfp4
