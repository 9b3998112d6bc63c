// The LoRA kernels for SM80 and later.
#pragma once

#include <vector>

#include "core/divisor.hpp"
#include "core/kernel.hpp"
#include "core/lora_problem.hpp"
#include "cuda/portable/lora_layout.hpp"

namespace ng::portable {

std::vector<Kernel<LoraProblem>> lora_kernels();

namespace lora {

// How a grid shares the work. An item is a tile of one adapter's rows, a head and a strip of
// columns; only the device knows how many tiles there are. Heads that share their weights are
// folded into the rows instead, so that even a single token fills tiles.
struct Schedule {
  Divisor tile_rows;
  Divisor folded_heads;
  Divisor strips;
  Divisor items_per_tile;
  int teams = 1;  // The blocks, or clusters, that take items in turn.
};

ShrinkLayout shrink_layout(const LoraProblem& problem, const Config& config);
ExpandLayout expand_layout(const LoraProblem& problem, const Config& config);

Schedule shrink_schedule(const LoraProblem& problem, const ShrinkLayout& layout,
                         const Target& target);
Schedule expand_schedule(const LoraProblem& problem, const ExpandLayout& layout,
                         const Target& target);
Schedule lookup_schedule(const LoraProblem& problem, const Target& target);

// The index in kShrinkVariants.
int variant_of(const ShrinkLayout& layout);

Status shrink(const LoraProblem& problem, const Config& config, const Launch& launch);
Status expand(const LoraProblem& problem, const Config& config, const Launch& launch);
Status lookup(const LoraProblem& problem, const Config& config, const Launch& launch);

}  // namespace lora
}  // namespace ng::portable
