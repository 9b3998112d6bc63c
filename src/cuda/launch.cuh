// The one way in which kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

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

// The kernel takes a ptx::Successor after `arguments`. It must call ptx::follow_earlier_grid, since
// it may be a dependent launch.
template <auto kKernel, class... Arguments>
Status launch_kernel(const Grid& grid, const Launch& launch, const Arguments&... arguments) {
  const DeviceInfo& device = *launch.target.device;
  if (grid.shared_bytes > 0) NG_TRY(allow_all_shared_memory<kKernel>(device));

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  const bool dependent = launch.target.options.dependent_launch && device.capability >= 90;
  if (dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(static_cast<unsigned>(grid.threads)),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(launch.stream),
                                  attributes,
                                  count};
  return check(cudaLaunchKernelEx(&config, kKernel, arguments..., ptx::Successor{dependent}),
               "to launch a kernel");
}

}  // namespace ng::cuda
