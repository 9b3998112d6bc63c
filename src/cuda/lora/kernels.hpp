// The LoRA kernels for SM80 and later.
#pragma once

#include <cstdint>
#include <vector>

#include "core/divisor.hpp"
#include "core/kernel.hpp"
#include "core/lora_problem.hpp"
#include "cuda/lora/layout.hpp"

namespace ng::portable {

std::vector<Kernel<LoraProblem>> lora_kernels();

namespace lora {

// A vector of indices that any thread may read without a test. An absent one repeats a rank.
struct Probe {
  const char* data;
  uint32_t stride_bytes;
  int last;
  bool wide;
};

// How a grid shares the work. An item is a tile of one adapter's rows, a head and a strip of
// columns; only the device knows how many tiles there are. Heads that share their weights are
// folded into the rows instead, so that even a single token fills tiles.
struct Schedule {
  int rows_shift;  // A tile has at most 2 to this power of rows.
  Divisor folded_heads;
  Divisor strips;
  Divisor items_per_tile;
  int teams;          // The blocks, or clusters, that take items in turn.
  int slice_columns;  // If the slices are equally wide.
  // What the walker reads.
  Probe starts;
  Probe ends;
  Probe slots;
  Probe ranks;
  Probe permutation;
  Probe offsets;
};

Schedule shrink_schedule(const LoraProblem& problem, const ShrinkLayout& layout,
                         const Target& target);
Schedule expand_schedule(const LoraProblem& problem, const ExpandLayout& layout,
                         const Target& target);

// The index in kShrinkVariants.
int variant_of(const LoraProblem& problem, const Config& config);

Status shrink(const LoraProblem& problem, const Config& config, const Launch& launch);
Status expand(const LoraProblem& problem, const Config& config, const Launch& launch);
Status lookup(const LoraProblem& problem, const Config& config, const Launch& launch);

}  // namespace lora
}  // namespace ng::portable
