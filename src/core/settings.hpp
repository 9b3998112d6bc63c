// The process-wide settings. The environment is read once, when they are first used.
#pragma once

#include <cstdint>
#include <string>

#include "core/kernel.hpp"

namespace ng {

Status set_option(int32_t option, int64_t value);
Status get_option(int32_t option, int64_t& value);

// The call's own options, over the process-wide ones. It fails while a bad value from the
// environment has not been replaced.
Status options_of(const ng_call& call, Options& options);

// Labels with spaces between. Only the registry can tell whether they are valid.
struct ForcedKernels {
  std::string labels;
  const char* source = "";  // What messages call them.
};

inline constexpr const char* kForcedKernelsSetting = "the kernel setting";

ForcedKernels forced_kernels();
void set_forced_kernels(const char* labels);

// Changes whenever plans made earlier must be made again.
uint64_t plan_epoch();
void start_plan_epoch();

}  // namespace ng
