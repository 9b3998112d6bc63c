// The machine's CUDA devices. This header needs no CUDA, and nothing here runs before it is called.
#pragma once

#include "core/kernel.hpp"
#include "core/status.hpp"

namespace ng::cuda {

struct Device {
  DeviceInfo info{};     // Without the name, which only a slow query gives.
  int architecture = 0;  // That of the code which this build runs on it; 0 if there is none.
};

// Asks the driver once for each device, in a way that is legal during stream capture.
Status find_device(int ordinal, const Device*& device);

// With the name.
Status describe_device(int ordinal, DeviceInfo& info);

// Changes what later calls of `find_device` say. Plans made before it are stale.
Status set_nvfp4_checked(int ordinal, bool passed);

// Makes a device current on this thread, and restores what was current when it is destroyed.
class DeviceGuard {
 public:
  DeviceGuard() = default;
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (restore_ != nullptr) restore_(previous_context_);
  }

  Status enter(int ordinal);

 private:
  void (*restore_)(void* context) = nullptr;
  void* previous_context_ = nullptr;
};

// Null if the driver lacks it. Only builds with CUDA define it.
void* driver_function(const char* name);

// Whether a driver can run this build. Versions are CUDA's own numbers, such as 12080 for 12.8.
// `driver` is the latest that the driver supports, or 0 if there is no driver. Any driver of the
// runtime's major version will do.
Status check_driver(int ordinal, int driver, int runtime);

}  // namespace ng::cuda
