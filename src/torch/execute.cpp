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
  if (status != NG_OK) throw Failure(status, ng_last_error());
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
    throw Failure(NG_RUNTIME_ERROR,
                  "torch gave no current stream for cuda:" + std::to_string(device));
  }
  return stream;
}

int32_t thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return static_cast<int32_t>(threads);
}

// Freeing it right after the launch is safe: torch's allocator reuses memory in stream order.
class Workspace {
 public:
  explicit Workspace(int32_t device) : device_(device) {}

  static void* allocate(void* self, size_t bytes) {
    return static_cast<Workspace*>(self)->take(static_cast<int64_t>(bytes));
  }

 private:
  void* take(int64_t bytes) {
    const int64_t stride = 1;
    const bool cpu = device_ == NG_CPU;
    AtenTensorHandle tensor = nullptr;
    if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(),
                                 cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
                                 cpu ? 0 : device_, &tensor) != AOTI_TORCH_SUCCESS) {
      return nullptr;
    }
    tensor_.reset(tensor);
    void* address = nullptr;
    aoti_torch_get_data_ptr(tensor, &address);
    return address;
  }

  int32_t device_;
  std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)> tensor_{
      nullptr, aoti_torch_delete_tensor_object};
};

// From the lowest bit: two ng_switch values of two bits each, `followed`, 31 bits of `num_sms`,
// and `batch_invariant`.
void unpack_options(int64_t options, ng_call& call) {
  constexpr std::array<int32_t, 4> kSwitches{NG_INHERIT, NG_ON, NG_AUTO, NG_OFF};
  if (options < 0 || options >> 37 != 0) {
    throw Failure(NG_INVALID_ARGUMENT,
                  "options is " + std::to_string(options) + ", which no Options packs to");
  }
  call.dependent_launch = kSwitches[options & 3];
  call.constant_weights = kSwitches[options >> 2 & 3];
  call.followed = static_cast<int32_t>(options >> 4 & 1);
  call.num_sms = static_cast<int32_t>(options >> 5 & INT32_MAX);
  call.batch_invariant |= static_cast<int32_t>(options >> 36);
}

}  // namespace

void Arguments::execute(const char* kernel, bool batch_invariant, int64_t options) const {
  const void* args = bytes_.data();
  ng_call call{};
  call.size = sizeof(call);
  call.kernel = kernel;
  call.batch_invariant = batch_invariant ? 1 : 0;
  unpack_options(options, call);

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

  Workspace workspace(device);
  call.allocate = Workspace::allocate;
  call.allocate_context = &workspace;
  check(operation_.run(args, &call));
}

}  // namespace ng::binding

// Makes this thread's next valid call fill `plan` and throw instead of running; NULL cancels that.
// Returns the plan that was still waiting, if any.
extern "C" NG_API ng_plan* ng_torch_divert(ng_plan* plan) {
  return std::exchange(ng::binding::diverted_plan, plan);
}
