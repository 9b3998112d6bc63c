// What stands in for device.cu in a CPU-only build.
#ifndef NG_WITH_CUDA

#include "cuda/device.hpp"

namespace ng::cuda {
namespace {

Status no_cuda(int ordinal) {
  return unsupported(
      "the device is cuda:%d, but this build of narrowgemm is CPU-only; build it "
      "again where nvcc is on the PATH",
      ordinal);
}

}  // namespace

Status find_device(int ordinal, const Device*& /*device*/) { return no_cuda(ordinal); }

Status describe_device(int ordinal, DeviceInfo& /*info*/) { return no_cuda(ordinal); }

Status set_nvfp4_checked(int ordinal, bool /*passed*/) { return no_cuda(ordinal); }

Status DeviceGuard::enter(int ordinal) { return no_cuda(ordinal); }

}  // namespace ng::cuda

#endif
