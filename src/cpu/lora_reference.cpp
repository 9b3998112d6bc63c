// The LoRA operations as their formulas read: one thread, one element at a time.
#include "core/formats.hpp"
#include "cpu/lora_kernels.hpp"

namespace ng::cpu {
namespace {

template <class Body>
void for_each_row(const LoraProblem& problem, const Body& body) {
  for (const LoraTile& tile : lora_tiles(problem.batch, 1)) {
    for (int head = 0; head < problem.heads; ++head) body(tile, tile.tokens.front(), head);
  }
}

// x[first : first + count] times the start of one row of the weights.
float dot(const LoraProblem& problem, int slot, int token, int head, int column, int first,
          int count) {
  const Matrix weights = weights_of_head(problem, head);
  double sum = 0;
  for (int k = 0; k < count; ++k) {
    sum += double{load_float(problem.x, head, token, first + k)} *
           load_float(weights, slot, column, k);
  }
  return static_cast<float>(sum);
}

}  // namespace

Status lora_shrink_reference(const LoraProblem& problem, const Config& /*config*/,
                             const Launch& /*launch*/) {
  for_each_row(problem, [&](const LoraTile& tile, int token, int head) {
    for (int column = 0; column < problem.slices * tile.rank; ++column) {
      store_float(problem.out, head, token, column,
                  dot(problem, tile.slot, token, head, column, 0, problem.depth));
    }
  });
  return {};
}

Status lora_expand_reference(const LoraProblem& problem, const Config& /*config*/,
                             const Launch& /*launch*/) {
  const Matrix& out = problem.out;
  for_each_row(problem, [&](const LoraTile& tile, int token, int head) {
    for (int slice = 0; slice < problem.slices; ++slice) {
      const float scaling = *problem.scalings.at<float>(0, tile.slot, slice);
      const int end = problem.slice_start(slice + 1);
      for (int column = problem.slice_start(slice); column < end; ++column) {
        const float sum =
            dot(problem, tile.slot, token, head, column, slice * tile.rank, tile.rank);
        const float old = load_float(out, head, token, column);
        store_float(out, head, token, column, scaling * sum);  // Rounds the update.
        store_float(out, head, token, column, old + load_float(out, head, token, column));
      }
    }
  });
  return {};
}

Status lora_lookup_reference(const LoraProblem& problem, const Config& /*config*/,
                             const Launch& /*launch*/) {
  clear_output(problem);
  for_each_row(problem, [&](const LoraTile& tile, int token, int /*head*/) {
    for (int column = 0; column < tile.rank; ++column) {
      *problem.out.at<uint16_t>(0, token, column) = problem.look_up(tile.slot, token, column);
    }
  });
  return {};
}

}  // namespace ng::cpu
