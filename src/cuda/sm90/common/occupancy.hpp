// How many blocks and clusters of a launch run at once.
#pragma once

#include <algorithm>

#include "core/kernel.hpp"

namespace ng::sm90 {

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
