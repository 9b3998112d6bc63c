// The threaded quantisers. A thread takes whole tiles, so a tile's second reading comes from its
// cache, and works on runs of a row in loops that the compiler vectorises.
#include <algorithm>
#include <array>
#include <vector>

#include "core/quant_arithmetic.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quant_kernels.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

constexpr int kRun = 256;
constexpr int kTaskElements = 1 << 15;  // Enough work to be worth waking a thread.

// Calls `body(run, values)` with each run of a tile, widened to FP32.
template <class Body>
NG_INLINE void for_each_run(const Matrix& matrix, const QuantTile& tile, const Body& body) {
  std::array<float, kRun> values;  // NOLINT(*-member-init): clearing it costs as much as a run.
  for (int row = 0; row < tile.rows; ++row) {
    for (int col = 0; col < tile.cols; col += kRun) {
      const Run run{tile.group, tile.row + row, tile.col + col, std::min(kRun, tile.cols - col)};
      load_run(matrix, run, values.data());
      body(run, values.data());
    }
  }
}

NG_INLINE uint32_t amax_of(const QuantProblem& problem, const QuantTile& tile) {
  uint32_t amax = 0;
  for_each_run(problem.values, tile, [&](const Run& run, const float* values) NG_INLINE_LAMBDA {
    for (int i = 0; i < run.cols; ++i) amax = std::max(amax, magnitude_bits(values[i]));
  });
  return amax;
}

template <class Function>
NG_INLINE void convert(const Matrix& from, const Matrix& to, const QuantTile& tile,
                       const Function& function) {
  for_each_run(from, tile, [&](const Run& run, float* values) NG_INLINE_LAMBDA {
    std::transform(values, values + run.cols, values, function);
    store_run(to, run, values);
  });
}

NG_INLINE void encode(const QuantProblem& problem, const QuantTile& tile) {
  const float scale = *problem.scale_of(tile.group, tile.row, tile.col);
  convert(problem.values, problem.codes, tile,
          [scale, rule = problem.rule](float value) { return scaled_value(value, scale, rule); });
}

// Tiles whose elements share a scale, in tasks of about equal work.
class Tasks {
 public:
  Tasks(const QuantProblem& problem, const Config& config, const Launch& launch)
      : problem_(&problem),
        tiles_(problem.granularity == NG_PER_TENSOR ? row_pieces(problem, kTaskElements)
                                                    : scale_tiles(problem)),
        threads_(launch.cpu_threads),
        level_(level_of(config)) {
    const int64_t elements = tiles_.rows * std::min<int64_t>(tiles_.cols, problem.cols);
    tiles_per_task_ = kTaskElements / std::clamp<int64_t>(elements, 1, kTaskElements);
  }

  int64_t count() const { return ceil_div(tiles_.count, tiles_per_task_); }

  // Calls `body(task, tile)` with every tile.
  template <class Body>
  void run(const Body& body) const {
    parallel_for(count(), threads_, [&](int64_t task) {
      const int64_t end = std::min(tiles_.count, (task + 1) * tiles_per_task_);
      with_level(level_, [&](auto /*lanes*/) {
        for (int64_t index = task * tiles_per_task_; index < end; ++index) {
          body(task, tiles_.at(*problem_, index));
        }
      });
    });
  }

 private:
  const QuantProblem* problem_;
  QuantTiles tiles_;
  int64_t tiles_per_task_ = 1;
  int threads_;
  Level level_;
};

uint32_t amax_of_tensor(const QuantProblem& problem, const Tasks& tasks) {
  std::vector<uint32_t> partial(static_cast<size_t>(tasks.count()) + 1);  // Never empty.
  tasks.run([&](int64_t task, const QuantTile& tile) NG_INLINE_LAMBDA {
    uint32_t& amax = partial[static_cast<size_t>(task)];
    amax = std::max(amax, amax_of(problem, tile));
  });
  return *std::max_element(partial.begin(), partial.end());
}

}  // namespace

Status quantize_threaded(const QuantProblem& problem, const Config& config, const Launch& launch) {
  const Tasks tasks(problem, config, launch);
  const bool per_tensor = problem.granularity == NG_PER_TENSOR;
  if (per_tensor && problem.rule != NG_SCALE_GIVEN) {
    *problem.scale_of(0, 0, 0) =
        scale_from_amax(amax_of_tensor(problem, tasks), problem.rule, problem.pow2_scales);
  }
  tasks.run([&](int64_t /*task*/, const QuantTile& tile) NG_INLINE_LAMBDA {
    if (!per_tensor) {
      *problem.scale_of(tile.group, tile.row, tile.col) =
          scale_from_amax(amax_of(problem, tile), problem.rule, problem.pow2_scales);
    }
    encode(problem, tile);
  });
  return {};
}

Status dequantize_threaded(const QuantProblem& problem, const Config& config,
                           const Launch& launch) {
  Tasks(problem, config, launch).run([&](int64_t /*task*/, const QuantTile& tile) NG_INLINE_LAMBDA {
    const float scale = *problem.scale_of(tile.group, tile.row, tile.col);
    convert(problem.codes, problem.values, tile, [scale](float code) { return code * scale; });
  });
  return {};
}

}  // namespace ng::cpu
