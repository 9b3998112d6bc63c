// The one way in which kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <type_traits>

#include "core/kernel.hpp"
#include "cuda/ptx/grid.cuh"

namespace ng::cuda {

inline Status check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Clears an error that is not sticky, so that the next call starts clean.
  return runtime_error("CUDA failed %s: %s", action, cudaGetErrorString(error));
}

struct Grid {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster = 1;
  bool writes_weights = false;  // Which its successor may read before its wait.
};

// The blocks to launch for `items` of work, in a kernel that strides over them by the grid's size.
inline int64_t blocks_for(int64_t items, const Target& target) {
  return std::clamp<int64_t>(items, 1, target.limits_sms() ? target.sms() : INT32_MAX);
}

// Raises the kernel's limit on dynamic shared memory to the device's, once for each device.
template <auto kKernel>
Status allow_all_shared_memory(const DeviceInfo& device) {
  static std::atomic<uint64_t> done{0};
  int ordinal = 0;
  NG_TRY(check(cudaGetDevice(&ordinal), "to name the current device"));
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if (done.load(std::memory_order_acquire) & bit) return {};
  cudaFuncAttributes attributes;
  NG_TRY(check(cudaFuncGetAttributes(&attributes, kKernel), "to load a kernel"));
  const int bytes = device.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  NG_TRY(check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
               "to reserve shared memory"));
  done.fetch_or(bit, std::memory_order_release);
  return {};
}

// The last of `arguments` is a place for the ptx::Successor, which this supplies.
Status launch_function(const void* kernel, const Grid& grid, const Launch& launch,
                       std::span<void*> arguments);

// Converts the arguments to the types of the kernel's parameters.
template <class... Parameters>
Status launch_as(void (*kernel)(Parameters...), const Grid& grid, const Launch& launch,
                 const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[]{const_cast<void*>(static_cast<const void*>(&arguments))...};
  return launch_function(reinterpret_cast<const void*>(kernel), grid, launch, addresses);
}

// The kernel takes a ptx::Successor after `arguments`. It must call ptx::follow_earlier_grid, since
// it may be a dependent launch.
template <auto kKernel, class... Arguments>
Status launch_kernel(const Grid& grid, const Launch& launch, const Arguments&... arguments) {
  if (grid.shared_bytes > 0) NG_TRY(allow_all_shared_memory<kKernel>(*launch.target.device));
  return launch_as(kKernel, grid, launch, arguments..., ptx::Successor{});
}

}  // namespace ng::cuda
