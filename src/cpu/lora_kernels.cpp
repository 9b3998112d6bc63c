#include "cpu/lora_kernels.hpp"

#include <string>
#include <utility>

#include "cpu/levels.hpp"

namespace ng::cpu {

std::vector<LoraTile> lora_tiles(const LoraBatch& batch, int height) {
  std::vector<LoraTile> tiles;
  for (int g = 0; g < batch.segments; ++g) {
    const LoraSegment segment = batch.segment(g);
    const int rank = segment.empty() ? 0 : batch.rank(segment.slot);
    for (int position = segment.begin; rank > 0 && position < segment.end; ++position) {
      const int token = batch.token(position);
      if (token < 0) continue;
      if (tiles.empty() || tiles.back().slot != segment.slot ||
          std::cmp_equal(tiles.back().tokens.size(), height)) {
        tiles.push_back({segment.slot, rank});
      }
      tiles.back().tokens.push_back(token);
    }
  }
  return tiles;
}

void clear_output(const LoraProblem& problem) {
  for (int token = 0; token < problem.batch.tokens; ++token) {
    for (int column = 0; column < problem.columns; ++column) {
      *problem.out.at<uint16_t>(0, token, column) = 0;
    }
  }
}

std::vector<Kernel<LoraProblem>> lora_kernels() {
  const auto describe = [](const char* operation, const char* kind, int priority) {
    return KernelInfo{.name = std::string("cpu_") + operation + '_' + kind,
                      .operation = operation,
                      .formats = "bf16 or fp16",
                      .tags = kind,
                      .priority = priority};
  };
  const auto reference = [&](const char* operation) {
    return describe(operation, "reference", kReferencePriority);
  };
  const auto vectorised = [&](const char* operation) {
    KernelInfo info = describe(operation, "threaded", kPortablePriority);
    info.parameters = {kLevelParameter};
    return info;
  };
  return {
      {reference(kLoraShrink), {}, lora_shrink_reference},
      {vectorised(kLoraShrink), configure_levels<LoraProblem>, lora_shrink_threaded},
      {reference(kLoraExpand), {}, lora_expand_reference},
      {vectorised(kLoraExpand), configure_levels<LoraProblem>, lora_expand_threaded},
      {reference(kLoraLookup), {}, lora_lookup_reference},
      {describe(kLoraLookup, "threaded", kPortablePriority), {}, lora_lookup_threaded},
  };
}

}  // namespace ng::cpu
