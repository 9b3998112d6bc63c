// Offers an operation of the C API to PyTorch. A binding is a table that names the members of the
// operation's argument struct; the schema of torch.ops.narrowgemm.<name> follows from it, with
// `str? label` (a forced kernel), `bool batch_invariant` and `int options` added at the end. Every
// operation writes into tensors that it is given and returns nothing, so allocation is traceable
// Python.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "narrowgemm/narrowgemm.h"

namespace ng::binding {

inline constexpr size_t kMaxParameters = 61;  // With the last three, the most that torch takes.
inline constexpr size_t kMaxArgsBytes = 4096;

// How a call fails. Python has a type of exception for each status.
struct Failure : std::runtime_error {
  Failure(ng_status code, const std::string& message) : runtime_error(message), status(code) {}

  ng_status status;
};

enum class Kind : uint8_t {
  kInput,
  kOptionalInput,
  kOutput,
  kOptionalOutput,
  kInteger,  // int32_t
  kFlag,     // int32_t
  kReal,     // const float*
};

struct Parameter {
  const char* name;
  Kind kind;
  size_t offset;  // Of its member in the argument struct.

  bool is_optional() const { return kind == Kind::kOptionalInput || kind == Kind::kOptionalOutput; }
  bool is_output() const { return kind == Kind::kOutput || kind == Kind::kOptionalOutput; }
};

struct Operation {
  const char* name = nullptr;
  std::vector<Parameter> parameters{};
  size_t args_bytes = 0;
  ng_status (*run)(const void* args, const ng_call* call) = nullptr;
  ng_status (*plan)(const void* args, const ng_call* call, ng_plan* plan) = nullptr;
};

// Null if there is none.
const Operation* find_operation(std::string_view name);

// What a binding needs from the dispatcher (dispatcher.cpp).
using BoxedKernel = void (*)(uint64_t* stack, uint64_t inputs, uint64_t outputs);
void register_operation(const Operation& operation, BoxedKernel kernel);
void call_boxed(const Operation& operation, const uint64_t* stack);

template <class Args, class Member>
Parameter parameter(const char* name, Kind kind, Member Args::*member) {
  const Args args{};
  const auto address = [](const void* object) { return static_cast<const char*>(object); };
  return {name, kind, static_cast<size_t>(address(&(args.*member)) - address(&args))};
}

template <class Args>
Parameter input(const char* name, ng_tensor Args::*member) {
  return parameter(name, Kind::kInput, member);
}
template <class Args>
Parameter optional_input(const char* name, ng_tensor Args::*member) {
  return parameter(name, Kind::kOptionalInput, member);
}
template <class Args>
Parameter output(const char* name, ng_tensor Args::*member) {
  return parameter(name, Kind::kOutput, member);
}
template <class Args>
Parameter optional_output(const char* name, ng_tensor Args::*member) {
  return parameter(name, Kind::kOptionalOutput, member);
}
template <class Args>
Parameter integer(const char* name, int32_t Args::*member) {
  return parameter(name, Kind::kInteger, member);
}
template <class Args>
Parameter flag(const char* name, int32_t Args::*member) {
  return parameter(name, Kind::kFlag, member);
}
template <class Args>
Parameter real(const char* name, const float* Args::*member) {
  return parameter(name, Kind::kReal, member);
}

// A member of a struct that starts at `start` in the argument struct.
inline Parameter within(size_t start, Parameter member) {
  member.offset += start;
  return member;
}

// The members of the ng_operand at `start`.
// NOLINTBEGIN(bugprone-macro-parentheses): the literals are joined.
#define NG_WEIGHT_PARAMETERS(name, start)                                             \
  within(start, input(name, &ng_operand::codes)),                                     \
      within(start, optional_input(name "_scale", &ng_operand::scale)),               \
      within(start, optional_input(name "_global_scale", &ng_operand::global_scale)), \
      within(start, integer(name "_format", &ng_operand::format)),                    \
      within(start, integer(name "_scale_layout", &ng_operand::scale_layout)),        \
      within(start, integer(name "_row_offset", &ng_operand::row_offset)),            \
      within(start, integer(name "_k_offset", &ng_operand::k_offset)),                \
      within(start, optional_input(name "_zero_point", &ng_operand::zero_point)),     \
      within(start, integer(name "_group_size", &ng_operand::group_size))
// NOLINTEND(bugprone-macro-parentheses)

// Define one at namespace scope for each operation. Its first parameter is a required tensor, whose
// device supplies the stream and the scratch. `kForm` tells apart several of one function.
template <class Args, ng_status (*kRun)(const Args*, const ng_call*),
          ng_status (*kPlan)(const Args*, const ng_call*, ng_plan*), int kForm = 0>
class Binding {
 public:
  Binding(const char* name, const std::vector<Parameter>& parameters) {
    static_assert(sizeof(Args) <= kMaxArgsBytes && offsetof(Args, size) == 0);
    operation() = {name, parameters, sizeof(Args), run, plan};
    register_operation(operation(), boxed);
  }

 private:
  // A boxed kernel has no context argument, so each operation needs a function of its own.
  static Operation& operation() {
    static Operation instance;
    return instance;
  }
  static void boxed(uint64_t* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    call_boxed(operation(), stack);
  }
  static ng_status run(const void* args, const ng_call* call) {
    return kRun(static_cast<const Args*>(args), call);
  }
  static ng_status plan(const void* args, const ng_call* call, ng_plan* result) {
    return kPlan(static_cast<const Args*>(args), call, result);
  }
};

// The argument struct of one call, filled parameter by parameter.
class Arguments {
 public:
  explicit Arguments(const Operation& operation) : operation_(operation) {
    std::memset(bytes_.data(), 0, operation.args_bytes);
    std::memcpy(bytes_.data(), &operation.args_bytes, sizeof(size_t));
  }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  void set_tensor(const Parameter& parameter, const ng_tensor& tensor) { put(parameter, tensor); }
  void set_integer(const Parameter& parameter, int32_t value) { put(parameter, value); }
  void set_real(const Parameter& parameter, double value) {
    float& slot = reals_[real_count_++];
    slot = static_cast<float>(value);
    put(parameter, &slot);
  }

  // Runs the operation on torch's current stream, or plans it for `explain` (execute.cpp).
  // `options` is packed as in _options.py. Throws a Failure with the library's message.
  void execute(const char* kernel, bool batch_invariant, int64_t options) const;

 private:
  template <class Value>
  void put(const Parameter& parameter, const Value& value) {
    std::memcpy(bytes_.data() + parameter.offset, &value, sizeof(Value));
  }

  const Operation& operation_;
  alignas(std::max_align_t) std::array<std::byte, kMaxArgsBytes> bytes_;
  std::array<float, kMaxParameters> reals_;
  size_t real_count_ = 0;
};

}  // namespace ng::binding
