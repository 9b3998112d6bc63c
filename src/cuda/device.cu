#include "cuda/device.hpp"

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <mutex>

#include "core/build.hpp"
#include "core/text.hpp"
#include "cuda/launch.cuh"

namespace ng::cuda {
namespace {

constexpr int kMaxDevices = 256;

// A description is never changed or freed, since other threads may be reading it.
std::array<std::atomic<const Device*>, kMaxDevices> known{};

struct Contexts {
  decltype(&cuCtxGetCurrent) get =
      reinterpret_cast<decltype(get)>(driver_function("cuCtxGetCurrent"));
  decltype(&cuCtxSetCurrent) set =
      reinterpret_cast<decltype(set)>(driver_function("cuCtxSetCurrent"));
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

// Lets this thread load code while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Never launched: it is the subject of occupancy queries.
__global__ void occupancy_probe() {}

// Each block asks for all of the shared memory, so that no two fit on an SM.
Status count_clusters(int ordinal, DeviceInfo& info) {
  const RelaxedCapture relaxed;
  DeviceGuard guard;
  NG_TRY(guard.enter(ordinal));
  NG_TRY(allow_all_shared_memory<occupancy_probe>(info));
  for (unsigned blocks = 2; blocks <= NG_MAX_CLUSTER; ++blocks) {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {blocks, 1, 1};
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks * info.sm_count);
    config.blockDim = dim3(128);
    config.dynamicSmemBytes = info.shared_bytes_per_block;
    // Not the legacy stream, which may not be used while a blocking stream is being captured.
    config.stream = cudaStreamPerThread;
    config.attrs = &attribute;
    config.numAttrs = 1;
    int count = 0;
    const cudaError_t error = cudaOccupancyMaxActiveClusters(&count, occupancy_probe, &config);
    const Status status = check(error, "to count clusters");
    // A partition of a GPU may be too small for some sizes.
    if (!status.ok() && error != cudaErrorInvalidClusterSize) return status;
    info.clusters[blocks - 1] = status.ok() ? count : 0;
  }
  return {};
}

Status query(int ordinal, Device& device) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    const Status status = check(error, format("to find cuda:%d", ordinal).c_str());
    NG_TRY(check_driver(ordinal, driver, CUDART_VERSION));
    return status;
  }
  if (ordinal >= count) {
    return invalid_argument("the device is cuda:%d; its ordinal should be below %d", ordinal,
                            count);
  }
  const auto get = [&](cudaDeviceAttr attribute, int& value) {
    return check(cudaDeviceGetAttribute(&value, attribute, ordinal), "to describe a device");
  };
  DeviceInfo& info = device.info;
  int major = 0, minor = 0, clock_khz = 0, memory_khz = 0, bus_bits = 0;
  NG_TRY(get(cudaDevAttrComputeCapabilityMajor, major));
  NG_TRY(get(cudaDevAttrComputeCapabilityMinor, minor));
  NG_TRY(get(cudaDevAttrMultiProcessorCount, info.sm_count));
  NG_TRY(get(cudaDevAttrMaxSharedMemoryPerBlockOptin, info.shared_bytes_per_block));
  NG_TRY(get(cudaDevAttrMaxSharedMemoryPerMultiprocessor, info.shared_bytes_per_sm));
  NG_TRY(get(cudaDevAttrClockRate, clock_khz));
  NG_TRY(get(cudaDevAttrMemoryClockRate, memory_khz));
  NG_TRY(get(cudaDevAttrGlobalMemoryBusWidth, bus_bits));
  info.size = sizeof(info);
  info.capability = major * 10 + minor;
  info.clock_mhz = std::max(1, clock_khz / 1000);
  // Memory transfers on both edges of its clock.
  info.memory_gb_per_s = std::max(1, static_cast<int>(2e-6 * memory_khz * bus_bits / 8));
  info.clusters[0] = info.sm_count;
  device.architecture = serving_architecture(built_architectures(), info.capability);
  return device.architecture >= 90 ? count_clusters(ordinal, info) : Status{};
}

}  // namespace

void* driver_function(const char* name) {
  void* address = nullptr;
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
  return check(error, "to find the driver").ok() ? address : nullptr;
}

Status find_device(int ordinal, const Device*& device) {
  static std::mutex mutex;
  if (ordinal < 0 || ordinal >= kMaxDevices) {
    return invalid_argument("the device is %d; it should be NG_CPU or a CUDA ordinal", ordinal);
  }
  if (known[ordinal] == nullptr) {
    const std::scoped_lock lock(mutex);
    if (known[ordinal] == nullptr) {
      Device found;
      NG_TRY(query(ordinal, found));
      known[ordinal] = new Device(found);
    }
  }
  device = known[ordinal];
  return {};
}

Status describe_device(int ordinal, DeviceInfo& info) {
  const Device* device = nullptr;
  NG_TRY(find_device(ordinal, device));
  cudaDeviceProp properties;
  NG_TRY(check(cudaGetDeviceProperties(&properties, ordinal), "to name a device"));
  info = device->info;
  copy_text(info.name, properties.name);
  return {};
}

Status set_nvfp4_checked(int ordinal, bool passed) {
  const Device* device = nullptr;
  NG_TRY(find_device(ordinal, device));
  if ((device->info.nvfp4_checked != 0) == passed) return {};
  auto* const changed = new Device(*device);
  changed->info.nvfp4_checked = passed ? 1 : 0;
  known[ordinal] = changed;
  return {};
}

// It goes by contexts, for two reasons. A new thread is on device 0 but has no context, and driver
// calls need one. And going back by cudaSetDevice(0) would create a context on an unused GPU.
Status DeviceGuard::enter(int ordinal) {
  int current = 0;
  NG_TRY(check(cudaGetDevice(&current), "to name the current device"));
  CUcontext context = nullptr;
  if (contexts().get == nullptr || contexts().set == nullptr ||
      contexts().get(&context) != CUDA_SUCCESS) {
    return runtime_error("CUDA failed to name the current context");
  }
  if (context != nullptr && current == ordinal) return {};
  NG_TRY(check(cudaSetDevice(ordinal), "to select the tensors' device"));
  if (context != nullptr || ordinal != 0) {
    previous_context_ = context;
    restore_ = [](void* previous) { contexts().set(static_cast<CUcontext>(previous)); };
  }
  return {};
}

}  // namespace ng::cuda
