// A direct way from Python to an operation, for plain tensors in eager mode. The dispatcher's
// boxing takes about as long as a kernel launch, which matters in decode. This path reads tensors
// through DLPack's C exchange API and uses Python's limited API, so it too is tied to no version.
//
// It only ever declines: whatever is unusual or wrong goes to the dispatcher, which deals with it.
// A build without Python's headers leaves it out.
#if __has_include(<Python.h>)

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

// torch hides its copy of the DLPack standard's header from stable-ABI builds, with all of ATen.
#undef TORCH_TARGET_VERSION
#undef TORCH_STABLE_ONLY
#include <ATen/dlpack.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using Reference = std::unique_ptr<PyObject, void (*)(PyObject*)>;

Reference own(PyObject* object) { return {object, Py_DecRef}; }

// What the path needs of torch's Python side. It lives as long as the process.
struct Torch {
  const DLPackExchangeAPI* exchange = nullptr;
  PyObject* tensor_type = nullptr;
  PyObject* parameter_type = nullptr;
  PyObject* is_neg = nullptr;
  PyObject* requires_grad = nullptr;  // The attribute's name.
  PyObject* is_grad_enabled = nullptr;
  PyObject* is_deterministic = nullptr;
  PyObject* increment_version = nullptr;
  PyObject* observers = nullptr;  // A tuple of functions: does something want to see the call?
  PyObject* errors = nullptr;     // A tuple of exception types, by ng_status.
};

Torch front;

// Takes a new reference. An error counts as true, since true always means "decline".
bool is_true(PyObject* result) {
  const Reference owned = own(result);
  return result != Py_False && (result == nullptr || PyObject_IsTrue(result) != 0);
}

ng_dtype dtype_of(DLDataType type) {
  if (type.lanes != 1) return NG_ABSENT;
  switch (type.code) {
    case kDLFloat8_e4m3fn:
      return NG_FLOAT8_E4M3;
    case kDLBfloat:
      return NG_BFLOAT16;
    case kDLFloat:
      return type.bits == 32 ? NG_FLOAT32 : type.bits == 16 ? NG_FLOAT16 : NG_ABSENT;
    case kDLInt:
      return type.bits == 32 ? NG_INT32 : type.bits == 64 ? NG_INT64 : NG_ABSENT;
    case kDLUInt:
      return type.bits == 8 ? NG_UINT8 : NG_ABSENT;
    default:
      return NG_ABSENT;
  }
}

// A tensor without memory (a ZeroTensor, or one under functionalisation) gives its offset as its
// address. Real addresses are rarely so low, which saves most tensors the question.
bool lacks_memory(PyObject* object, const void* data, size_t element_bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (address >= uintptr_t{1} << 40) return false;
  static PyObject* const name = PyUnicode_InternFromString("storage_offset");
  const Reference offset = own(PyObject_CallMethodObjArgs(object, name, nullptr));
  return !offset || address == PyLong_AsSize_t(offset.get()) * element_bytes;
}

// The dimensions of a layer's `x` before its last, which the library sees as one.
using Leading = std::span<const int64_t>;

// Makes a matrix of `[..., K]`, if it has the leading dimensions and a view will do.
bool merge_rows(const DLTensor& tensor, Leading leading, ng_tensor& view) {
  const int last = tensor.ndim - 1;
  if (last < 0 || !std::ranges::equal(leading, Leading(tensor.shape, last))) return false;
  int64_t rows = 1;
  int64_t step = tensor.shape[last] * tensor.strides[last];
  for (int dim = last - 1; dim >= 0; --dim) {
    if (tensor.shape[dim] == 1) continue;
    if (rows == 1) step = tensor.strides[dim];
    if (tensor.strides[dim] != rows * step) return false;
    rows *= tensor.shape[dim];
  }
  view.ndim = 2;
  view.shape[0] = rows;
  view.shape[1] = tensor.shape[last];
  view.strides[0] = step;
  view.strides[1] = tensor.strides[last];
  return true;
}

bool read_memory(PyObject* object, DLTensor& tensor) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return (type == front.tensor_type || type == front.parameter_type) &&
         front.exchange->dltensor_from_py_object_no_sync(object, &tensor) == 0;
}

// With `leading`, those dimensions are merged.
bool read_tensor(PyObject* object, bool grad_enabled, const Leading* leading, ng_tensor& view) {
  DLTensor tensor{};
  if (!read_memory(object, tensor)) return false;
  if (grad_enabled && is_true(PyObject_GetAttr(object, front.requires_grad))) return false;

  const bool cuda = tensor.device.device_type == kDLCUDA;
  view.dtype = dtype_of(tensor.dtype);
  if (view.dtype == NG_ABSENT || (!cuda && tensor.device.device_type != kDLCPU)) return false;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.device = cuda ? tensor.device.device_id : NG_CPU;
  if (leading != nullptr) {
    if (!merge_rows(tensor, *leading, view)) return false;
  } else {
    if (tensor.ndim > NG_MAX_DIMS) return false;
    view.ndim = tensor.ndim;
    std::copy_n(tensor.shape, tensor.ndim, view.shape);
    std::copy_n(tensor.strides, tensor.ndim, view.strides);
  }
  // A tensor of any dtype may be negated lazily, and DLPack does not say so.
  return !is_true(PyObject_CallFunctionObjArgs(front.is_neg, object, nullptr)) &&
         !lacks_memory(object, view.data, tensor.dtype.bits / 8);
}

bool is_by_token(std::string_view name) {
  return name == "x" || name == "out" || name == "addend" || name.starts_with("residual");
}

bool read_value(const Parameter& parameter, PyObject* value, bool grad_enabled,
                const Leading* leading, Arguments& arguments) {
  if (parameter.kind == Kind::kReal) {
    if (!PyFloat_CheckExact(value)) return false;
    arguments.set_real(parameter, PyFloat_AsDouble(value));
  } else if (parameter.kind == Kind::kFlag) {
    if (!PyBool_Check(value)) return false;
    arguments.set_integer(parameter, value == Py_True ? 1 : 0);
  } else if (parameter.kind == Kind::kInteger) {
    if (!PyLong_CheckExact(value)) return false;
    int overflow = 0;
    const long integer = PyLong_AsLongAndOverflow(value, &overflow);
    if (overflow != 0 || !std::in_range<int32_t>(integer)) return false;
    arguments.set_integer(parameter, static_cast<int32_t>(integer));
  } else if (value != Py_None || !parameter.is_optional()) {
    ng_tensor view{};
    if (leading != nullptr && !is_by_token(parameter.name)) leading = nullptr;
    if (!read_tensor(value, grad_enabled, leading, view)) return false;
    arguments.set_tensor(parameter, view);
  }
  return true;
}

bool read_options(PyObject* value, int64_t& options) {
  if (value == Py_None) return true;
  static PyObject* const name = PyUnicode_InternFromString("_packed");
  const Reference packed = own(PyObject_GetAttr(value, name));
  options = packed ? PyLong_AsLongLong(packed.get()) : -1;
  return options >= 0;
}

// Whether a mode or a tracer wants to see the call.
bool is_observed() {
  for (Py_ssize_t i = 0; i < PyTuple_Size(front.observers); ++i) {
    if (is_true(PyObject_CallNoArgs(PyTuple_GetItem(front.observers, i)))) return true;
  }
  return false;
}

// Lets autograd notice that a tensor which it saved has been overwritten.
bool mark_outputs_written(const Operation& operation, PyObject* const* values) {
  for (const Parameter& parameter : operation.parameters) {
    PyObject* value = *values++;
    if (!parameter.is_output() || value == Py_None) continue;
    const Reference tensors = own(PyTuple_Pack(1, value));
    if (!tensors ||
        !own(PyObject_CallFunctionObjArgs(front.increment_version, tensors.get(), nullptr))) {
      return false;
    }
  }
  return true;
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  // Python may end a daemon thread here by unwinding it.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// The operation's parameters, `kernel` and perhaps `options`.
using Values = std::span<PyObject* const>;

bool has_count(const Operation& operation, Values values) {
  const size_t count = operation.parameters.size();
  return values.size() == count + 1 || values.size() == count + 2;
}

// Returns whether it ran. Throws as `execute` does.
bool run(const Operation& operation, Values values, const Leading* leading) {
  Arguments arguments(operation);
  const bool grad_enabled = is_true(PyObject_CallNoArgs(front.is_grad_enabled));
  auto value = values.begin();
  for (const Parameter& parameter : operation.parameters) {
    if (!read_value(parameter, *value++, grad_enabled, leading, arguments)) return false;
  }
  PyObject* label = *value++;
  const char* kernel = label == Py_None ? nullptr : PyUnicode_AsUTF8AndSize(label, nullptr);
  if (label != Py_None && kernel == nullptr) return false;
  int64_t options = 0;
  if (value != values.end() && !read_options(*value, options)) return false;
  const bool batch_invariant = is_true(PyObject_CallNoArgs(front.is_deterministic));
  const WithoutGil unlocked;
  arguments.execute(kernel, batch_invariant, options);
  return true;
}

// Returns whether it ran.
PyObject* call(const Operation& operation, Values values) {
  if (!has_count(operation, values) || is_observed() || !run(operation, values, nullptr)) {
    PyErr_Clear();
    return PyBool_FromLong(0);
  }
  return mark_outputs_written(operation, values.data()) ? PyBool_FromLong(1) : nullptr;
}

PyObject* new_rows(PyObject* x, Leading leading, int64_t columns) {
  static PyObject* const name = PyUnicode_InternFromString("new_empty");
  const Py_ssize_t last = std::ssize(leading);
  const Reference shape = own(PyTuple_New(last + 1));
  for (Py_ssize_t dim = 0; shape && dim <= last; ++dim) {
    PyObject* size = PyLong_FromLongLong(dim < last ? leading[dim] : columns);
    if (size == nullptr || PyTuple_SetItem(shape.get(), dim, size) != 0) return nullptr;
  }
  return shape ? PyObject_CallMethodObjArgs(x, name, shape.get(), nullptr) : nullptr;
}

// The result of a layer that ran: like `x`, with a column for each row of the last weights.
PyObject* run_layer(const Operation& operation, Values values) {
  std::array<PyObject*, kMaxParameters + 2> filled{};
  std::ranges::copy(values, filled.begin());
  size_t out_at = 0;
  size_t weights_at = 0;
  for (size_t i = 0; i < operation.parameters.size(); ++i) {
    if (operation.parameters[i].kind == Kind::kOutput) out_at = i;
    if (operation.parameters[i].kind == Kind::kInput) weights_at = i;
  }
  DLTensor x{};
  DLTensor w{};
  if (!read_memory(values[0], x) || !read_memory(values[weights_at], w) || x.ndim < 1 ||
      w.ndim != 2) {
    return nullptr;
  }
  const Leading leading(x.shape, x.ndim - 1);
  // No destructor may release it, since a daemon thread can unwind here without the GIL.
  PyObject* out = filled[out_at] = new_rows(values[0], leading, w.shape[0]);
  try {
    if (out != nullptr && run(operation, {filled.data(), values.size()}, &leading)) return out;
  } catch (const std::exception&) {
    Py_DecRef(out);
    throw;
  }
  Py_DecRef(out);
  return nullptr;
}

// A layer's tokens have any leading dimensions, and its `out` is None. Reshaping and allocating in
// Python would take longer than all the rest. Returns the result, or None if it did not run.
PyObject* call_layer(const Operation& operation, Values values) {
  if (has_count(operation, values) && !is_observed()) {
    if (PyObject* out = run_layer(operation, values)) return out;
  }
  PyErr_Clear();
  return Py_NewRef(Py_None);
}

template <PyObject* (*kCall)(const Operation&, Values)>
PyObject* from_python(PyObject* self, PyObject* const* values, Py_ssize_t count) {
  try {
    return kCall(*static_cast<const Operation*>(PyCapsule_GetPointer(self, nullptr)),
                 {values, static_cast<size_t>(count)});
  } catch (const Failure& failure) {
    return PyErr_Format(PyTuple_GetItem(front.errors, failure.status), "%s", failure.what());
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

bool adopt(PyObject* hooks) {
  Torch found;
  PyObject* capsule = nullptr;
  if (PyArg_ParseTuple(hooks, "OOOOOOOOOO", &capsule, &found.tensor_type, &found.parameter_type,
                       &found.is_neg, &found.requires_grad, &found.is_grad_enabled,
                       &found.is_deterministic, &found.increment_version, &found.observers,
                       &found.errors) == 0) {
    return false;
  }
  found.exchange =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (found.exchange == nullptr || found.exchange->header.version.major != DLPACK_MAJOR_VERSION ||
      found.exchange->dltensor_from_py_object_no_sync == nullptr) {
    return false;
  }
  Py_IncRef(hooks);
  front = found;
  return true;
}

template <PyObject* (*kCall)(const Operation&, Values)>
PyObject* function_of(const char* name, PyObject* hooks) {
  static PyMethodDef method{
      "eager_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(from_python<kCall>)),
      METH_FASTCALL, nullptr};
  const Operation* operation = find_operation(name);
  if (operation == nullptr || (front.exchange == nullptr && !adopt(hooks))) {
    PyErr_Clear();
    return Py_NewRef(Py_None);
  }
  const Reference self = own(PyCapsule_New(const_cast<Operation*>(operation), nullptr, nullptr));
  return self ? PyCFunction_NewEx(&method, self.get(), nullptr) : nullptr;
}

}  // namespace
}  // namespace ng::binding

// The eager function of an operation, or None if this torch cannot serve one. `hooks` is a tuple
// with the members of `Torch`. The caller holds the GIL.
extern "C" NG_API PyObject* ng_torch_eager_function(const char* name, PyObject* hooks) {
  return ng::binding::function_of<ng::binding::call>(name, hooks);
}

// The same for `call_layer`.
extern "C" NG_API PyObject* ng_torch_eager_layer(const char* name, PyObject* hooks) {
  return ng::binding::function_of<ng::binding::call_layer>(name, hooks);
}

#endif
