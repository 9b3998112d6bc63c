// The functions that describe the library, its kernels and devices.
#include "api/boundary.hpp"
#include "core/build.hpp"
#include "core/device_models.hpp"
#include "cuda/device.hpp"
#include "registry/table.hpp"

using ng::Status;
using ng::api::guarded;
using ng::api::update_struct;

const char* ng_last_error() { return ng::api::last_error(); }

const char* ng_version() { return ng::version(); }

const char* ng_cuda_architectures() { return ng::built_architectures(); }

ng_status ng_describe_device(int32_t device, ng_device_info* info) {
  const auto fill = [&](ng_device_info& whole) -> Status {
    if (device < NG_CPU) {
      return ng::invalid_argument("device is %d; it should be NG_CPU or a CUDA ordinal", device);
    }
    if (device != NG_CPU) return ng::cuda::describe_device(device, whole);
    whole = ng::cpu_device();
    return {};
  };
  return guarded([&] { return update_struct("info", info, fill); });
}

ng_status ng_describe_model(const char* model, ng_device_info* info) {
  const auto fill = [&](ng_device_info& whole) {
    NG_TRY(ng::api::check_not_null("model", model));
    return ng::describe_model(model, whole);
  };
  return guarded([&] { return update_struct("info", info, fill); });
}

int32_t ng_kernel_count() {
  int32_t count = 0;
  guarded([&] {
    count = static_cast<int32_t>(ng::registry::all_kernels().size());
    return Status{};
  });
  return count;
}

ng_status ng_describe_kernel(int32_t index, ng_kernel_info* info) {
  const auto fill = [&](ng_kernel_info& whole) -> Status {
    if (index < 0 || index >= ng_kernel_count()) {
      return ng::invalid_argument("index is %d; it should be from 0 to %d", index,
                                  ng_kernel_count() - 1);
    }
    const auto& [kernel, built] = ng::registry::all_kernels()[index];
    whole = {.size = sizeof(whole),
             .name = kernel->name.c_str(),
             .operations = kernel->operation,
             .formats = kernel->formats.c_str(),
             .requirements = kernel->requirements,
             .tags = kernel->tags,
             .min_capability = kernel->min_capability,
             .max_capability = kernel->max_capability,
             .priority = kernel->priority,
             .built = built ? 1 : 0};
    return {};
  };
  return guarded([&] { return update_struct("info", info, fill); });
}
