#include "cuda/device.hpp"

#include <string>

namespace ng::cuda {
namespace {

int major_of(int version) { return version / 1000; }

std::string name_of(int version) { return format("%d.%d", major_of(version), version / 10 % 100); }

// Operators know a driver by its release number, which CUDA does not report.
std::string first_driver(int major) {
  const char* const release = major == 12 ? " (release 525)" : major == 13 ? " (release 580)" : "";
  return format("a driver for CUDA %d.0%s or later", major, release);
}

}  // namespace

Status check_driver(int ordinal, int driver, int runtime) {
  if (major_of(driver) >= major_of(runtime)) return {};
  const std::string found =
      driver == 0 ? "no NVIDIA driver was found" : "the driver is for CUDA " + name_of(driver);
  return unsupported("the device is cuda:%d, but %s; this build uses CUDA %s, and needs %s",
                     ordinal, found.c_str(), name_of(runtime).c_str(),
                     first_driver(major_of(runtime)).c_str());
}

}  // namespace ng::cuda
