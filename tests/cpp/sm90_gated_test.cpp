// How a pair of tiles becomes an activation's result, run as host code.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "cuda/sm90/common/gating.hpp"
#include "cuda/sm90/dense/layout.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90 {
namespace {

constexpr Activation kHalves{NG_FUNCTION_SWIGLU};
constexpr Activation kInterleaved{NG_FUNCTION_GPT_OSS, true};
constexpr Activation kGateless{NG_FUNCTION_RELU2};

// The weight rows that the finishers take as the gate and the up of a result.
std::pair<int, int> rows_read(const Activation& activation, const TilePair& pair, int index,
                              int rank, int col) {
  const auto row = [&](bool up, int element) {
    const SumsAt at = sums_of(activation.has_gate(), activation.interleaved, rank, col / 8 * 8, up);
    EXPECT_LE(at.col + 8, kPairedRows);
    return pair.weight_row(index, at.rank) + at.col + element;
  };
  if (!activation.interleaved) return {row(false, col % 8), row(true, col % 8)};
  const int gate = row(col % 8 >= 4, col % 4 * 2);
  return {gate, gate + 1};
}

TEST(TilePair, GivesEachResultItsGateAndItsUp) {
  for (const Activation& activation : {kHalves, kInterleaved, kGateless}) {
    GemmProblem problem;
    problem.n = 1280;
    problem.gating.activation = activation;
    const auto cols = static_cast<int>(problem.out_cols());
    const TilePair pair = tile_pair(problem);
    std::vector<int> writers(cols);
    for (int tile = 0; tile < problem.n / kPairedRows; ++tile) {
      const int rank = tile % 2;
      const int first = pair.out_col(activation, pair.weight_row(tile / 2, rank), rank);
      for (int col = 0; col < kPairedRows; ++col) {
        const int gate = (first + col) * activation.step();
        ASSERT_EQ(rows_read(activation, pair, tile / 2, rank, col),
                  std::pair(gate, gate + activation.up_offset(cols)));
        ++writers.at(first + col);
      }
    }
    // With a gate, the blocks share a result's tokens.
    EXPECT_EQ(std::ranges::count(writers, activation.has_gate() ? 2 : 1), cols);
  }
}

TEST(Turns, TakeEachTokenOnceForEachResult) {
  constexpr int kTokens = 256;
  for (const bool has_gate : {false, true}) {
    for (const int warps : {4, 8, 12}) {
      std::vector<int> visits(kTokens);
      for (int worker = 0; worker < 2 * warps; ++worker) {
        const Turns turns = turns_of(has_gate, worker % 2, worker / 2, warps);
        for (int first = turns.first; first < kTokens; first += turns.step) {
          for (int token = first; token < first + kTurnTokens; ++token) ++visits.at(token);
        }
      }
      EXPECT_EQ(std::ranges::count(visits, has_gate ? 1 : 2), kTokens);
    }
  }
}

TEST(GatedDense, FinishersReadWhereConsumersWrite) {
  using namespace dense;
  for (const Design& design : kGatedDesigns) {
    const int slabs = design.slabs_per_consumer();
    for (int box = 0; box < design.consumer_warps() * slabs; ++box) {
      const int first = box % slabs * kSlab * design.consumers + box / slabs * kWarpRows;
      for (int i = 0; i < kWarpRows * design.rows; i += 8) {
        const int row = i / design.rows;
        const int col = i % design.rows;
        const uint32_t start =
            kOutput + box * design.warp_output_bytes() + output_offset(design, row, col % 16);
        ASSERT_EQ(tile_offset(design, first + row, col),
                  output_along_row(design, start, col / 16 * 16));
        ASSERT_LT(tile_offset(design, first + row, col), design.ring());
      }
    }
    const int launched = 65536 / design.block_threads() / 8 * 8 * (design.block_threads() / 128);
    EXPECT_LE(design.consumers * design.consumer_registers() + design.helper_registers() +
                  design.finisher_registers(),
              launched);
  }
}

TEST(GatedRagged, OnlyTheTallestTilesLastSlabsLieInTheRing) {
  using namespace ragged;
  for (int slabs = 1; slabs <= kMaxSlabs; ++slabs) {
    std::set<int> places;
    for (int i = 0; i < slabs * kSlab * kPairedRows; i += 8) {
      const int token = i / kPairedRows;
      const int offset = tile_offset(slabs, token, i % kPairedRows);
      const bool is_lent = slabs == kMaxSlabs && token >= 2 * kSlab;
      ASSERT_GE(offset, kUnitsAt + (is_lent ? kNarrowUnits : kRingUnits) * kUnitBytes);
      ASSERT_LE(offset + 16, kSharedBytes);
      ASSERT_TRUE(places.insert(offset).second);
    }
  }
}

}  // namespace
}  // namespace ng::sm90
