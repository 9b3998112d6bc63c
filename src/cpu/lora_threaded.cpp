// The LoRA operations on all threads. A task is a tile of one adapter's tokens, one head and some
// columns; it widens its operands to FP32 once. An element's order of summation is the same at
// every instruction level and in every batch.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "cpu/levels.hpp"
#include "cpu/lora_kernels.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

constexpr int kTileTokens = 64;
constexpr int kShrinkColumns = 16;
constexpr int kShrinkDepth = 256;
constexpr int kPartialSums = 16;
constexpr int kExpandColumns = 256;

struct Task {
  const LoraTile& tile;
  int head;
  int column;
};

template <class Body>
void for_each_task(const LoraProblem& problem, int columns, const Launch& launch,
                   const Body& body) {
  const std::vector<LoraTile> tiles = lora_tiles(problem.batch, kTileTokens);
  const int64_t strips = ceil_div(int64_t{problem.columns}, columns);
  const int64_t each = strips * problem.heads;
  parallel_for(std::ssize(tiles) * each, launch.cpu_threads, [&](int64_t index) {
    body(Task{tiles[index / each], static_cast<int>(index % each / strips),
              static_cast<int>(index % strips * columns)});
  });
}

// sums[i] += left[i] * right[i] for kCount of each, where `left` may be one number for all.
template <int kLanes, int kCount>
struct Sums {
  using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
  Vector vectors[kCount / kLanes]{};

  template <class Left>
  NG_INLINE void add_products(Left left, const float* right) {
    for (int i = 0; i < kCount / kLanes; ++i) {
      Vector a;
      Vector b;
      std::memcpy(&b, right + ptrdiff_t{i} * kLanes, sizeof b);
      if constexpr (std::is_pointer_v<Left>) {
        std::memcpy(&a, left + ptrdiff_t{i} * kLanes, sizeof a);
        vectors[i] += a * b;
      } else {
        vectors[i] += left * b;
      }
    }
  }
  float operator[](int i) const { return vectors[i / kLanes][i % kLanes]; }
};

using Row = std::array<float, kShrinkDepth>;

NG_INLINE void load_padded(const Matrix& matrix, const Run& run, Row& row) {
  load_run(matrix, run, row.data());
  std::fill(row.begin() + run.cols, row.end(), 0.0F);
}

template <int kLanes>
NG_INLINE void shrink(const LoraProblem& problem, const Task& task) {
  constexpr int kTogether = kLanes / 2;  // Columns whose sums fill half of the registers.
  const auto& [tile, head, first] = task;
  const int columns = std::min(kShrinkColumns, problem.slices * tile.rank - first);
  if (columns <= 0) return;
  const Matrix source = weights_of_head(problem, head);
  std::array<Row, kShrinkColumns> weights{};
  Row x{};
  std::vector<std::array<float, kShrinkColumns>> totals(tile.tokens.size());

  for (int k = 0, depth = 0; k < problem.depth; k += depth) {
    depth = std::min(kShrinkDepth, problem.depth - k);
    for (int column = 0; column < columns; ++column) {
      load_padded(source, {tile.slot, first + column, k, depth}, weights[column]);
    }
    for (size_t row = 0; row < tile.tokens.size(); ++row) {
      load_padded(problem.x, {head, tile.tokens[row], k, depth}, x);
      for (int column = 0; column < columns; column += kTogether) {
        std::array<Sums<kLanes, kPartialSums>, kTogether> sums;
        for (int i = 0; i < depth; i += kPartialSums) {
          for (int j = 0; j < kTogether; ++j) sums[j].add_products(&x[i], &weights[column + j][i]);
        }
        for (int j = 0; j < kTogether; ++j) {
          std::array<float, 4> quarters{};
          for (int i = 0; i < kPartialSums; ++i) quarters[i % 4] += sums[j][i];
          totals[row][column + j] += (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
        }
      }
    }
  }
  for (size_t row = 0; row < tile.tokens.size(); ++row) {
    store_run(problem.out, {head, tile.tokens[row], first, columns}, totals[row].data());
  }
}

// Updates `count` columns from `first` on, at most kWidth, which are all in one slice.
template <int kLanes, int kWidth>
NG_INLINE void expand_columns(const LoraProblem& problem, const Task& task, int slice, int first,
                              int count) {
  const LoraTile& tile = task.tile;
  const Matrix& out = problem.out;
  const Matrix weights = weights_of_head(problem, task.head);
  const float scaling = *problem.scalings.at<float>(0, tile.slot, slice);
  std::vector<float> row(tile.rank);
  std::vector<std::array<float, kWidth>> transposed(tile.rank);
  for (int column = 0; column < count; ++column) {
    load_run(weights, {tile.slot, first + column, 0, tile.rank}, row.data());
    for (int j = 0; j < tile.rank; ++j) transposed[j][column] = row[j];
  }
  std::array<float, kWidth> update{};
  std::array<float, kWidth> old{};
  for (const int token : tile.tokens) {
    load_run(problem.x, {task.head, token, int64_t{slice} * tile.rank, tile.rank}, row.data());
    Sums<kLanes, kWidth> sums;
    for (int j = 0; j < tile.rank; ++j) sums.add_products(row[j], transposed[j].data());
    std::memcpy(update.data(), sums.vectors, sizeof update);
    for (float& value : update) value *= scaling;

    const Run target{task.head, token, first, count};
    load_run(out, target, old.data());
    store_run(out, target, update.data());  // Rounds the update.
    load_run(out, target, update.data());
    for (int i = 0; i < kWidth; ++i) update[i] += old[i];
    store_run(out, target, update.data());
  }
}

template <int kLanes>
NG_INLINE void expand(const LoraProblem& problem, const Task& task) {
  constexpr int kWidth = 8 * kLanes;
  for (int slice = 0; slice < problem.slices; ++slice) {
    const int end = std::min(problem.slice_start(slice + 1), task.column + kExpandColumns);
    for (int first = std::max(problem.slice_start(slice), task.column); first < end;
         first += kWidth) {
      expand_columns<kLanes, kWidth>(problem, task, slice, first, std::min(kWidth, end - first));
    }
  }
}

}  // namespace

Status lora_shrink_threaded(const LoraProblem& problem, const Config& config,
                            const Launch& launch) {
  for_each_task(problem, kShrinkColumns, launch, [&](const Task& task) {
    with_level(level_of(config),
               [&](auto lanes) NG_INLINE_LAMBDA { shrink<lanes()>(problem, task); });
  });
  return {};
}

Status lora_expand_threaded(const LoraProblem& problem, const Config& config,
                            const Launch& launch) {
  for_each_task(problem, kExpandColumns, launch, [&](const Task& task) {
    with_level(level_of(config),
               [&](auto lanes) NG_INLINE_LAMBDA { expand<lanes()>(problem, task); });
  });
  return {};
}

Status lora_lookup_threaded(const LoraProblem& problem, const Config& /*config*/,
                            const Launch& launch) {
  clear_output(problem);
  for_each_task(problem, problem.columns, launch, [&](const Task& task) {
    // A row of the weights at a time, since the tokens' entries of one may share pages.
    for (int column = 0; column < task.tile.rank; ++column) {
      for (const int token : task.tile.tokens) {
        *problem.out.at<uint16_t>(0, token, column) =
            problem.look_up(task.tile.slot, token, column);
      }
    }
  });
  return {};
}

}  // namespace ng::cpu
