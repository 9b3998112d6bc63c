// What a kernel declares to the planner, and what it is given to run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/gemm_support.hpp"
#include "core/status.hpp"
#include "narrowgemm/base.h"

namespace ng {

using DeviceInfo = ng_device_info;

// The driver keeps this much shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

// The settings in force for one call.
struct Options {
  int num_sms = 0;  // 0 is no limit. Under a limit, a kernel launches at most this many blocks.
  bool dependent_launch = false;  // A kernel may start before its predecessor ends.
  bool constant_weights = false;
  bool batch_invariant = false;
  bool any_neighbour = false;  // Dependent launch is not kept to pairs of our own kernels.
};

// All that planning depends on besides the problem.
struct Target {
  const DeviceInfo* device = nullptr;
  Options options;

  bool limits_sms() const { return options.num_sms > 0 && options.num_sms < device->sm_count; }
  int sms() const { return limits_sms() ? options.num_sms : device->sm_count; }
};

// One way to run a kernel. `values` are its run-time parameters, named by `KernelInfo::parameters`.
struct Config {
  std::array<int, 6> values{};
  double estimated_us = 0;  // Compared only among kernels of one priority; 0 without a model.
  size_t scratch_bytes = 0;
  int tile_tokens = 0;  // Of a GEMM that reads a TokenTileList, which its caller may then supply.
  int split = 1;        // Of a Hopper FP8 GEMM's K. Those with equal splits give the same bits.
};

// The weights of a call's next GEMM, which a kernel may prefetch: a run of bytes for each group.
struct Upcoming {
  const void* data = nullptr;  // It and the stride are multiples of 16.
  int64_t bytes = 0;
  int64_t group_stride = 0;
};

struct Launch {
  Target target;
  void* stream = nullptr;
  void* scratch = nullptr;  // At least the configuration's `scratch_bytes`, aligned to 16.
  int cpu_threads = 1;
  double gemm_us = 0;     // The planner's estimate, if the call is one GEMM.
  bool followed = false;  // The stream's next kernel is known to be ours.
  Upcoming upcoming{};

  // For a step that is not the last of its call.
  Launch before_another() const {
    Launch step = *this;
    step.followed = true;
    return step;
  }
};

inline constexpr int kReferencePriority = 0;
inline constexpr int kPortablePriority = 10;
inline constexpr int kTunedPriority = 20;
inline constexpr int kAnyLaterCapability = 9999;

struct KernelInfo {
  std::string name;
  const char* operation = "";  // Or several, with spaces between.
  std::string formats{};
  const char* requirements = "";
  const char* tags = "";
  int min_capability = 0;  // Both 0 for the CPU.
  int max_capability = 0;
  int priority = kPortablePriority;
  std::vector<const char*> parameters{};
  // Optional. Returns why the kernel runs on a device only when it is forced, or null.
  const char* (*withheld)(const DeviceInfo&) = nullptr;
  GemmSupport takes{};  // GEMM kernels only.
};

template <class Problem>
struct Kernel {
  KernelInfo info;
  // Adds each configuration that can run the problem, or returns why there is none: a string
  // literal, which starts with "layout: " if other strides or alignment would have served. A pure
  // function that is compiled into every build; unset, it stands for one default configuration.
  std::function<const char*(const Problem&, const Target&, std::vector<Config>&)> configure;
  // Unset where the build lacks the kernel's code. The problem's device is current.
  std::function<Status(const Problem&, const Config&, const Launch&)> launch;
};

}  // namespace ng
