// What the pipelined GEMM can run, in which configurations, and how long each should take.
#pragma once

#include <cstddef>
#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"
#include "cuda/portable/pipelined_layout.hpp"
#include "cuda/portable/pipelined_shares.hpp"

namespace ng::portable {

// The instructions that a kernel may use. They differ for FP8 operands alone.
enum class Form : uint8_t { kSm80, kSm89 };

struct Tuning {
  int variant = 0;  // For `variant_at`.
  int split = 1;    // The blocks that share a tile's K. None of them is idle.
  int stages = 2;
  int ways = 1;           // The teams of a block that streams.
  bool balanced = false;  // The blocks share out the last tiles' stages. It excludes a split.
};

// A configuration's values are the tile's tokens and rows, and then the other fields in order.
Tuning tuning_of(const GemmProblem& problem, Form form, const Config& config);

const char* configure_pipelined(const GemmProblem& problem, Form form, const Target& target,
                                std::vector<Config>& configs);

// Whether block scales are other than FP32, with one for each 128 x 128 of w from the start of K.
bool has_any_scales(const GemmProblem& problem);

// The product as a variant sees it, which the functions below take. Its epilogue is never swapped.
GemmProblem oriented(const GemmProblem& problem, const Variant& variant);

// The K of each part of a split but the last.
int part_depth(const GemmProblem& problem, const Tuning& tuning);

constexpr int block_warps(const Tuning& tuning) {
  return tuning.ways * variant_at(tuning.variant).team_warps();
}

int resident_blocks(const Tuning& tuning, const DeviceInfo& device);

// The blocks of a balanced product, which all run at once.
int balanced_blocks(const Tuning& tuning, const Target& target);

Shares shares_of(const GemmProblem& problem, const Tuning& tuning, const Target& target);

constexpr bool widens_x_first(const GemmProblem& problem, const Variant& variant) {
  return problem.x.format.bits() < variant.x_bits();
}

// The matrices in x: one for each group, unless the groups share out its rows.
constexpr int64_t x_matrices(const GemmProblem& problem) {
  const GroupLayout layout = problem.grouping.layout;
  return layout == GroupLayout::kBatch || layout == GroupLayout::kMasked ? problem.grouping.groups
                                                                         : 1;
}

// Of a stage, in the variants whose x may be widened first.
inline constexpr int kWideDepth = 2 * kSlab;

constexpr int64_t wide_x_pitch(const GemmProblem& problem) {
  return round_up(problem.k, kWideDepth);
}
constexpr int64_t part_pitch(const GemmProblem& problem) { return round_up(problem.n, 4); }

// Byte offsets. The list of token tiles comes first.
struct ScratchLayout {
  size_t wide_x = 0;  // FP16 [matrix][m][wide_x_pitch], or each matrix in stages.
  size_t flags = 0;   // A word for each warp of a balanced product.
  size_t parts = 0;   // FP32 [split][m][part_pitch], or a tile for each block if it is balanced.
  size_t total = 0;
};

ScratchLayout scratch_layout(const GemmProblem& problem, const Tuning& tuning,
                             const Target& target);

// Only builds with CUDA define it.
Status launch_pipelined_gemm(const GemmProblem& problem, const Tuning& tuning,
                             const Launch& launch);

}  // namespace ng::portable
