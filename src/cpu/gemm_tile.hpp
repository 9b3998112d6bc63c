// The two loops of the threaded GEMM, each of which computes and stores one tile of the output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/gemm_problem.hpp"
#include "core/output_tile.hpp"
#include "cpu/levels.hpp"

namespace ng::cpu {

inline constexpr int kMaxTileCols = 288;

// Beyond this many rows it pays to widen the weights once, into memory.
inline constexpr int kMaxStreamRows = 8;
void stream_tile(const GemmProblem& problem, const OutputTile& tile, Level level);

// A tile wastes no work if its width is a multiple of this.
inline constexpr int kBlockedColStep = 48;
inline constexpr int kMaxBlockedRows = 256;
void blocked_tile(const GemmProblem& problem, const OutputTile& tile, Level level);

// What `blocked_tile` does at the AMX level, where both sides are best a multiple of this.
inline constexpr int kAmxStep = 32;
void amx_tile(const GemmProblem& problem, const OutputTile& tile);

// Does to a tile's row-major sums what `finish_element` does to each. It overwrites them.
void finish_tile(const GemmProblem& problem, const OutputTile& tile, float* sums, int pitch,
                 Level level);

// Uninitialised elements that start on a cache line.
template <class T>
class Lines {
 public:
  // An aligned allocation would fragment the heap, so that each tile would touch new pages.
  explicit Lines(int64_t count)
      : storage_(new std::byte[static_cast<size_t>(count) * sizeof(T) + kLine]) {}

  T* data() const {
    const auto past_line = reinterpret_cast<uintptr_t>(storage_.get()) % kLine;
    return reinterpret_cast<T*>(storage_.get() + kLine - past_line);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<std::byte[]> storage_;
};

using Floats = Lines<float>;

}  // namespace ng::cpu
