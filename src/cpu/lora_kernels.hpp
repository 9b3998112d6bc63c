// The CPU's LoRA kernels.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/lora_problem.hpp"

namespace ng::cpu {

std::vector<Kernel<LoraProblem>> lora_kernels();

// Tokens of one adapter, whose rank is not 0.
struct LoraTile {
  int slot = 0;
  int rank = 0;
  std::vector<int> tokens{};
};

// Joins neighbouring segments of one slot, and cuts them into tiles of at most `height` tokens.
std::vector<LoraTile> lora_tiles(const LoraBatch& batch, int height);

// The look-up starts with this.
void clear_output(const LoraProblem& problem);

inline Matrix weights_of_head(const LoraProblem& problem, int head) {
  Matrix weights = problem.weights;
  weights.data = static_cast<uint16_t*>(weights.data) + head * problem.head_stride;
  return weights;
}

Status lora_shrink_reference(const LoraProblem& problem, const Config&, const Launch&);
Status lora_expand_reference(const LoraProblem& problem, const Config&, const Launch&);
Status lora_lookup_reference(const LoraProblem& problem, const Config&, const Launch&);

Status lora_shrink_threaded(const LoraProblem& problem, const Config& config, const Launch& launch);
Status lora_expand_threaded(const LoraProblem& problem, const Config& config, const Launch& launch);
Status lora_lookup_threaded(const LoraProblem& problem, const Config&, const Launch& launch);

}  // namespace ng::cpu
