// Runs a filled argument struct with torch's stream, threads and allocator.
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "torch/operation.hpp"

namespace ng::binding {
namespace {

thread_local ng_plan* diverted_plan = nullptr;

void check(ng_status status) {
  if (status != NG_OK) throw std::runtime_error(ng_last_error());
}

// The shim lives in libtorch_cuda, which a CPU-only torch lacks, and which Python may have loaded
// RTLD_LOCAL. So it is neither linked nor looked up in the global scope.
void* current_stream(int32_t device) {
  using Shim = AOTITorchError (*)(int32_t, void**);
  static const Shim shim = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Shim>(
        dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (shim == nullptr || shim(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch gave no current stream for cuda:" + std::to_string(device));
  }
  return stream;
}

int32_t thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return static_cast<int32_t>(threads);
}

// Freeing it right after the launch is safe: torch's allocator reuses memory in stream order.
class Scratch {
 public:
  Scratch(size_t bytes, int32_t device) {
    const auto size = static_cast<int64_t>(bytes);
    const int64_t stride = 1;
    const bool cpu = device == NG_CPU;
    AtenTensorHandle tensor = nullptr;
    if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                 cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
                                 cpu ? 0 : device, &tensor) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("out of memory for " + std::to_string(bytes) + " bytes of scratch");
    }
    tensor_.reset(tensor);
  }

  void* data() const {
    void* address = nullptr;
    aoti_torch_get_data_ptr(tensor_.get(), &address);
    return address;
  }

 private:
  std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)> tensor_{
      nullptr, aoti_torch_delete_tensor_object};
};

}  // namespace

void Arguments::execute(const char* kernel, bool batch_invariant) const {
  const void* args = bytes_.data();
  ng_call call{};
  call.size = sizeof(call);
  call.kernel = kernel;
  call.batch_invariant = batch_invariant ? 1 : 0;

  if (diverted_plan != nullptr) {
    check(operation_.plan(args, &call, diverted_plan));
    diverted_plan = nullptr;
    // Unwinding keeps the caller from going on to use outputs that were never written.
    throw std::runtime_error("the call was planned and not run");
  }

  int32_t device = NG_CPU;
  std::memcpy(&device,
              bytes_.data() + operation_.parameters.front().offset + offsetof(ng_tensor, device),
              sizeof(device));
  if (device == NG_CPU) {
    call.cpu_threads = thread_count();
  } else {
    call.stream = current_stream(device);
  }

  // Most calls need no scratch, so asking first would only slow them down.
  const ng_status status = operation_.run(args, &call);
  if (status != NG_SCRATCH_TOO_SMALL) return check(status);
  ng_plan plan{};
  plan.size = sizeof(plan);
  check(operation_.plan(args, &call, &plan));
  const Scratch scratch(plan.scratch_bytes, device);
  call.scratch = scratch.data();
  call.scratch_bytes = plan.scratch_bytes;
  check(operation_.run(args, &call));
}

}  // namespace ng::binding

// Makes this thread's next valid call fill `plan` and throw instead of running; NULL cancels that.
// Returns the plan that was still waiting, if any.
extern "C" NG_API ng_plan* ng_torch_divert(ng_plan* plan) {
  return std::exchange(ng::binding::diverted_plan, plan);
}
