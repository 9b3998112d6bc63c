#include "core/tensor_checks.hpp"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/gemm_problem.hpp"
#include "core/text.hpp"

namespace ng {
namespace {

// Far above any real tensor, and low enough that sums of a few byte offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 56;

constexpr std::array kDtypeNames{"absent",        "float32", "float16", "bfloat16",
                                 "float8_e4m3fn", "int32",   "int64",   "uint8"};

std::string dtype_names(Dtypes dtypes) {
  std::vector<const char*> names;
  for (int dtype = NG_ABSENT + 1; std::cmp_less(dtype, kDtypeNames.size()); ++dtype) {
    if (dtypes.contains(dtype)) names.push_back(kDtypeNames[dtype]);
  }
  return join(names, " or ");
}

std::string device_name(int32_t device) {
  return device == NG_CPU ? "cpu" : format("cuda:%d", device);
}

std::string list(const int64_t* values, size_t count) {
  std::vector<std::string> numbers;
  for (const int64_t value : std::span(values, count)) numbers.push_back(std::to_string(value));
  return format("[%s]", join(numbers, ", ").c_str());
}

std::string shape_of(const ng_tensor& tensor) { return list(tensor.shape, tensor.ndim); }
std::string strides_of(const ng_tensor& tensor) { return list(tensor.strides, tensor.ndim); }

int64_t bytes_each(const ng_tensor& tensor) {
  return element_bytes(static_cast<ng_dtype>(tensor.dtype));
}

// The bytes from the start of a tensor's first element to the end of its last; 0 if it has none.
int64_t span_bytes(const ng_tensor& tensor) {
  if (tensor.dtype == NG_ABSENT) return 0;
  int64_t last = 0;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 0) return 0;
    last += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return (last + 1) * bytes_each(tensor);
}

// The same for a tensor with elements, after addresses are reduced modulo `pitch` bytes.
int64_t span_bytes_within(const ng_tensor& tensor, int64_t pitch) {
  int64_t bytes = bytes_each(tensor);
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    bytes += (tensor.shape[dim] - 1) * (tensor.strides[dim] * bytes_each(tensor) % pitch);
  }
  return bytes;
}

// Exact for up to two dimensions. Beyond that, dimensions that interleave count as overlapping.
bool overlaps_itself(const ng_tensor& tensor) {
  std::array<int64_t, NG_MAX_DIMS> strides{};
  std::array<int64_t, NG_MAX_DIMS> extents{};
  int count = 0;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    if (tensor.strides[dim] == 0) return true;
    strides[count] = tensor.strides[dim];
    extents[count++] = tensor.shape[dim];
  }
  bool nested = true;
  for (int outer = 0; outer < count; ++outer) {
    int64_t inner_reach = 0;
    for (int inner = 0; inner < count; ++inner) {
      if (inner != outer && strides[inner] <= strides[outer]) {
        inner_reach += (extents[inner] - 1) * strides[inner];
      }
    }
    nested = nested && inner_reach < strides[outer];
  }
  if (nested || count != 2) return !nested;
  // The two dimensions first meet at the least common multiple of their strides.
  const int64_t divisor = std::gcd(strides[0], strides[1]);
  return strides[1] / divisor < extents[0] && strides[0] / divisor < extents[1];
}

// Whether `high` starts `distance` bytes after `low`, and the two keep to different parts of every
// period of one of their strides, as column slices of one buffer do.
bool interleave(const ng_tensor& low, const ng_tensor& high, int64_t distance) {
  for (const ng_tensor* tensor : {&low, &high}) {
    for (int dim = 0; dim < tensor->ndim; ++dim) {
      if (tensor->shape[dim] == 1 || tensor->strides[dim] == 0) continue;
      const int64_t pitch = tensor->strides[dim] * bytes_each(*tensor);
      const int64_t start = distance % pitch;
      if (span_bytes_within(low, pitch) <= start &&
          start + span_bytes_within(high, pitch) <= pitch) {
        return true;
      }
    }
  }
  return false;
}

bool may_overlap(const ng_tensor& a, const ng_tensor& b) {
  if (a.data == nullptr || b.data == nullptr) return false;
  const auto address = [](const ng_tensor& t) { return reinterpret_cast<uintptr_t>(t.data); };
  const ng_tensor& low = address(a) <= address(b) ? a : b;
  const ng_tensor& high = address(a) <= address(b) ? b : a;
  const uintptr_t distance = address(high) - address(low);
  if (std::cmp_greater_equal(distance, span_bytes(low)) || span_bytes(high) == 0) return false;
  return !interleave(low, high, static_cast<int64_t>(distance));
}

Status check_layout(const char* name, const ng_tensor& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    const int64_t extent = tensor.shape[dim];
    if (extent < 0 || extent > kMaxExtent) {
      return invalid_argument("%s has shape %s; each extent should be from 0 to %" PRId64, name,
                              shape_of(tensor).c_str(), kMaxExtent);
    }
    if (tensor.strides[dim] < 0) {
      return invalid_argument("%s has strides %s; none should be negative", name,
                              strides_of(tensor).c_str());
    }
    int64_t reach = 0;
    if (__builtin_mul_overflow(extent - 1, tensor.strides[dim], &reach) || reach > kMaxElements ||
        __builtin_mul_overflow(elements, extent, &elements) || elements > kMaxElements) {
      return invalid_argument(
          "%s has shape %s and strides %s; its element count and offsets should be at most 2^56",
          name, shape_of(tensor).c_str(), strides_of(tensor).c_str());
    }
  }
  return {};
}

Status check_placement(Argument argument, Argument first, bool planning) {
  const auto& [name, tensor] = argument;
  if (!argument.present()) return {};
  if (tensor.device != first.tensor.device) {
    return invalid_argument("%s is on %s; it should be on the same device as %s, %s", name,
                            device_name(tensor.device).c_str(), first.name,
                            device_name(first.tensor.device).c_str());
  }
  if (tensor.data == nullptr && !planning && span_bytes(tensor) != 0) {
    return invalid_argument("%s has null data; it should point to a tensor of shape %s", name,
                            shape_of(tensor).c_str());
  }
  return {};
}

}  // namespace

std::string dtype_name(int32_t dtype) {
  if (dtype >= 0 && std::cmp_less(dtype, kDtypeNames.size())) return kDtypeNames[dtype];
  return format("%d (unknown)", dtype);
}

Status check_tensor(Argument argument, Dtypes dtypes, int ndim) {
  const auto& [name, tensor] = argument;
  if (!dtypes.contains(tensor.dtype)) {
    return invalid_argument("%s %s %s; it should be %s", name,
                            argument.present() ? "has dtype" : "is",
                            dtype_name(tensor.dtype).c_str(), dtype_names(dtypes).c_str());
  }
  if (!argument.present()) return {};
  if (tensor.ndim != ndim) {
    return invalid_argument("%s has %d dimension%s; it should have %d", name, tensor.ndim,
                            tensor.ndim == 1 ? "" : "s", ndim);
  }
  if (tensor.device < NG_CPU) {
    return invalid_argument("%s has device %d; it should be NG_CPU or a CUDA ordinal", name,
                            tensor.device);
  }
  // A mask, because a division for each tensor would be a good part of a call's time.
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (bytes_each(tensor) - 1)) != 0) {
    return invalid_argument("%s starts at %p; it should be aligned to its %" PRId64
                            "-byte elements",
                            name, tensor.data, bytes_each(tensor));
  }
  return check_layout(name, tensor);
}

Status check_any_rank(Argument argument, Dtypes dtypes) {
  return check_tensor(argument, dtypes, std::clamp<int>(argument.tensor.ndim, 0, NG_MAX_DIMS));
}

int64_t element_count(const ng_tensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
  return count;
}

Status check_shape(Argument argument, std::initializer_list<int64_t> shape, const char* meaning) {
  const auto& [name, tensor] = argument;
  if (!argument.present() || std::ranges::equal(shape, std::span(tensor.shape, tensor.ndim))) {
    return {};
  }
  return invalid_argument("%s has shape %s; it should be %s, which is %s", name,
                          shape_of(tensor).c_str(), list(shape.begin(), shape.size()).c_str(),
                          meaning);
}

Status check_memory(std::initializer_list<Argument> outputs, std::initializer_list<Argument> inputs,
                    bool planning) {
  for (const auto& arguments : {inputs, outputs}) {
    for (const Argument& argument : arguments) {
      NG_TRY(check_placement(argument, *inputs.begin(), planning));
    }
  }
  for (const Argument& output : outputs) {
    if (span_bytes(output.tensor) == 0) continue;
    if (overlaps_itself(output.tensor)) {
      return invalid_argument(
          "%s overlaps itself, with shape %s and strides %s; each element should have its own "
          "address",
          output.name, shape_of(output.tensor).c_str(), strides_of(output.tensor).c_str());
    }
    for (const auto& others : {inputs, outputs}) {
      for (const Argument& other : others) {
        if (&other != &output && may_overlap(output.tensor, other.tensor)) {
          return invalid_argument("%s overlaps %s in memory; they should be apart", output.name,
                                  other.name);
        }
      }
    }
  }
  return {};
}

bool same_elements(const ng_tensor& a, const ng_tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.device != b.device || a.ndim != b.ndim) {
    return false;
  }
  for (int dim = 0; dim < a.ndim; ++dim) {
    if (a.shape[dim] != b.shape[dim]) return false;
    if (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

Matrix as_matrix(const ng_tensor& tensor) {
  if (tensor.dtype == NG_ABSENT) return {};
  Matrix matrix{.data = tensor.data, .dtype = static_cast<ng_dtype>(tensor.dtype)};
  if (tensor.ndim < 1) return matrix;
  const int col = tensor.ndim - 1;
  matrix.col_stride = tensor.shape[col] > 1 ? tensor.strides[col] : 1;
  if (col == 0) return matrix;
  const int row = col - 1;
  matrix.row_stride = tensor.strides[row];
  if (tensor.shape[row] <= 1) {
    const int64_t dense = std::max<int64_t>(tensor.shape[col] * matrix.col_stride, 1);
    matrix.row_stride = round_up(dense * bytes_each(tensor), 16) / bytes_each(tensor);
  }
  const int group = row - 1;
  if (group >= 0 && tensor.shape[group] > 1) matrix.group_stride = tensor.strides[group];
  return matrix;
}

}  // namespace ng
