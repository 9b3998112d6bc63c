// Registers operations with torch's dispatcher, and unboxes their calls, on the stable ABI.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using torch::stable::Tensor;
using torch::stable::detail::StableLibrary;
using torch::stable::detail::to;

// The dispatcher turns whatever a kernel throws into a plain RuntimeError.
thread_local ng_status latest_failure = NG_OK;

std::vector<const Operation*>& operations() {
  static std::vector<const Operation*> all;
  return all;
}

std::string schema_type(const Parameter& parameter, char& alias) {
  if (parameter.kind == Kind::kInteger) return "int";
  if (parameter.kind == Kind::kFlag) return "bool";
  if (parameter.kind == Kind::kReal) return "float";
  std::string type = "Tensor";
  if (parameter.is_output()) type += {'(', alias++, '!', ')'};
  return parameter.is_optional() ? type + '?' : type;
}

std::string schema(const Operation& operation) {
  std::string text = std::string(operation.name) + '(';
  char alias = 'a';
  for (const Parameter& parameter : operation.parameters) {
    text += schema_type(parameter, alias) + ' ' + parameter.name + ", ";
  }
  // Inductor cannot lower an operator that has a parameter named `kernel`.
  return text + "str? label=None, bool batch_invariant=False, int options=0) -> ()";
}

[[noreturn]] void refuse(const Parameter& parameter, const std::string& fault) {
  throw Failure(NG_INVALID_ARGUMENT, std::string(parameter.name) + ' ' + fault);
}

ng_dtype dtype_of(const Parameter& parameter, const Tensor& tensor) {
  static const std::array<std::pair<int32_t, ng_dtype>, 7> kKnown{{
      {aoti_torch_dtype_float8_e4m3fn(), NG_FLOAT8_E4M3},
      {aoti_torch_dtype_float32(), NG_FLOAT32},
      {aoti_torch_dtype_bfloat16(), NG_BFLOAT16},
      {aoti_torch_dtype_float16(), NG_FLOAT16},
      {aoti_torch_dtype_int32(), NG_INT32},
      {aoti_torch_dtype_int64(), NG_INT64},
      {aoti_torch_dtype_uint8(), NG_UINT8},
  }};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, dtype] : kKnown) {
    if (code == known) return dtype;
  }
  // Only the message depends on these codes being ScalarType's values.
  refuse(parameter, std::string("has dtype ") +
                        toString(static_cast<torch::headeronly::ScalarType>(code)) +
                        ", which no operation takes: values are float32, float16 or bfloat16, "
                        "codes float8_e4m3fn or uint8, and indices int32 or int64");
}

ng_tensor view_of(const Parameter& parameter, const Tensor& tensor) {
  ng_tensor view{};
  view.dtype = dtype_of(parameter, tensor);
  if (tensor.is_cuda()) {
    view.device = tensor.get_device_index();
  } else if (tensor.is_cpu()) {
    view.device = NG_CPU;
  } else {
    refuse(parameter, "is on an unsupported device; it should be on the CPU or a CUDA device");
  }
  const auto shape = tensor.sizes();
  if (shape.size() > NG_MAX_DIMS) {
    refuse(parameter, "has " + std::to_string(shape.size()) +
                          " dimensions; no operation takes more than " +
                          std::to_string(NG_MAX_DIMS));
  }
  view.ndim = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, view.shape);
  std::ranges::copy(tensor.strides(), view.strides);
  // Asking for a mutable pointer would copy a copy-on-write input.
  view.data = parameter.is_output() ? tensor.mutable_data_ptr()
                                    : const_cast<void*>(tensor.const_data_ptr());
  return view;
}

}  // namespace

const Operation* find_operation(std::string_view name) {
  const auto found = std::ranges::find(operations(), name, &Operation::name);
  return found == operations().end() ? nullptr : *found;
}

void register_operation(const Operation& operation, BoxedKernel kernel) {
  if (operation.parameters.size() > kMaxParameters) throw std::length_error(operation.name);
  // A library's registrations last as long as it does.
  static std::deque<StableLibrary> libraries;
  const auto open = [](StableLibrary::Kind kind, const char* key) -> StableLibrary& {
    return libraries.emplace_back(kind, "narrowgemm", key, __FILE__, __LINE__);
  };
  open(StableLibrary::Kind::FRAGMENT, nullptr).def(schema(operation).c_str());
  for (const char* key : {"CPU", "CUDA"}) {
    open(StableLibrary::Kind::IMPL, key).impl(operation.name, kernel);
  }
  operations().push_back(&operation);
}

void call_boxed(const Operation& operation, const uint64_t* stack) try {
  // The kernel owns what is on the stack, so it takes all of that before anything can throw.
  const size_t count = operation.parameters.size();
  std::array<std::optional<Tensor>, kMaxParameters> tensors;
  for (size_t i = 0; i < count; ++i) {
    const Parameter& parameter = operation.parameters[i];
    if (parameter.is_optional()) {
      tensors[i] = to<std::optional<Tensor>>(stack[i]);
    } else if (parameter.kind == Kind::kInput || parameter.kind == Kind::kOutput) {
      tensors[i] = to<Tensor>(stack[i]);
    }
  }
  const auto kernel = to<std::optional<std::string>>(stack[count]);

  Arguments arguments(operation);
  for (size_t i = 0; i < count; ++i) {
    const Parameter& parameter = operation.parameters[i];
    if (parameter.kind == Kind::kReal) {
      arguments.set_real(parameter, to<double>(stack[i]));
    } else if (parameter.kind == Kind::kFlag) {
      arguments.set_integer(parameter, to<bool>(stack[i]) ? 1 : 0);
    } else if (parameter.kind == Kind::kInteger) {
      const auto value = to<int64_t>(stack[i]);
      if (!std::in_range<int32_t>(value)) {
        refuse(parameter, "is " + std::to_string(value) + "; it should fit in 32 bits");
      }
      arguments.set_integer(parameter, static_cast<int32_t>(value));
    } else if (const auto& tensor = tensors[i]; tensor && tensor->defined()) {
      arguments.set_tensor(parameter, view_of(parameter, *tensor));
    } else if (!parameter.is_optional()) {
      refuse(parameter, "is None; it should be a tensor");
    }
  }
  arguments.execute(kernel ? kernel->c_str() : nullptr, to<bool>(stack[count + 1]),
                    to<int64_t>(stack[count + 2]));
} catch (const Failure& failure) {
  latest_failure = failure.status;
  throw;
}

}  // namespace ng::binding

// Returns and forgets the status of this thread's latest operator that failed.
extern "C" NG_API ng_status ng_torch_take_failure() {
  return std::exchange(ng::binding::latest_failure, NG_OK);
}
