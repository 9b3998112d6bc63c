// What the Hopper loops ask of a problem, and how many of their blocks and clusters run at once.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/gemm_problem.hpp"
#include "core/grouping.hpp"
#include "core/kernel.hpp"

namespace ng::sm90 {

// Item numbers, doubled in a halved wave, must fit in 32 bits.
inline constexpr int64_t kMaxItems = int64_t{1} << 29;
inline constexpr int64_t kMaxTmaStride = int64_t{1} << 40;

inline bool suits_tma(const Matrix& matrix, int64_t k) {
  const int64_t most = kMaxTmaStride / element_bytes(matrix.dtype);
  return has_aligned_rows(matrix, 16) && matrix.row_stride >= k && matrix.row_stride < most &&
         matrix.group_stride < most;
}

// Whether every row of the output is whole, aligned vectors of `width` elements.
inline bool stores_vectors(const GemmProblem& problem, int width) {
  return has_whole_vectors(problem.epilogue.out, problem.n, width);
}

// Whether the output is 16-bit rows of whole 16-byte vectors, with no addend.
inline bool has_staged_output(const GemmProblem& problem) {
  return problem.epilogue.out.dtype != NG_FLOAT32 && !problem.epilogue.addend.present() &&
         stores_vectors(problem, 8);
}

// That, and no bias or alpha.
inline bool has_plain_output(const GemmProblem& problem) {
  return has_staged_output(problem) && !problem.epilogue.bias.present() &&
         problem.epilogue.alpha == 1;
}

// Whether there are rows of no group that nothing has zeroed yet.
inline bool can_zero_rows(const GemmProblem& problem) {
  return problem.grouping.layout == GroupLayout::kRowIndices &&
         problem.grouping.list.size == nullptr;
}

// Whether L2 should drop the weights first, if each load of them serves so many tokens. They are
// then read once, or else make way for tokens that outweigh the output.
inline bool evicts_weights(const GemmProblem& problem, int tokens) {
  return expected_rows(problem) <= tokens ||
         (!problem.grouping.present() && problem.k >= problem.n);
}

inline constexpr int kMinStages = 2;

// `most` is what the registers allow.
inline int resident_blocks(int shared_bytes, int most, const DeviceInfo& device) {
  if (shared_bytes > device.shared_bytes_per_block) return 0;
  return std::min(most, device.shared_bytes_per_sm / (shared_bytes + kReservedSharedBytes));
}

inline int resident_clusters(int size, int blocks_per_sm, const Target& target) {
  // A caller's description may count more clusters than its SMs hold.
  const DeviceInfo& device = *target.device;
  const int fitting = std::min(device.clusters[size - 1], device.sm_count / size) * blocks_per_sm;
  // The hardware may give every block an SM of its own, so a limit on SMs is one on blocks.
  return target.limits_sms() ? std::min(fitting, target.sms() / size) : fitting;
}

}  // namespace ng::sm90
