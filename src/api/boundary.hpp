// The boundary between C callers and the library: size-tagged structs in, and a status out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <new>

#include "core/status.hpp"

namespace ng::api {

const char* last_error() noexcept;

// Keeps the message as this thread's last error, and returns `code`.
ng_status fail(ng_status code, const char* message) noexcept;

// Runs a function that returns a Status. No exception gets past it.
template <class Body>
ng_status guarded(const Body& body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? NG_OK : fail(status.code, status.message.c_str());
  } catch (const std::bad_alloc&) {
    return fail(NG_OUT_OF_MEMORY, "out of memory on the host");
  } catch (const std::exception& error) {
    return fail(NG_RUNTIME_ERROR, error.what());
  } catch (...) {
    return fail(NG_RUNTIME_ERROR, "an unknown exception was thrown");
  }
}

Status check_not_null(const char* name, const void* pointer);

// Copies a struct that begins with its size. An older caller's shorter one is extended with zeros,
// and a newer caller's longer one must be zero in all that this library does not know.
Status read_sized(const char* name, const void* given, void* copy, size_t known_bytes);

template <class Struct>
Status read_struct(const char* name, const Struct* given, Struct& copy) {
  return read_sized(name, given, &copy, sizeof(Struct));
}

// Lets `fill` work on a whole copy of the caller's struct, and on success writes back what fits.
template <class Struct, class Fill>
Status update_struct(const char* name, Struct* given, const Fill& fill) {
  Struct copy;
  NG_TRY(read_struct(name, given, copy));
  const size_t size = copy.size;
  NG_TRY(fill(copy));
  copy.size = size;
  std::memcpy(given, &copy, std::min(size, sizeof(Struct)));
  return {};
}

template <class Args>
using Operation = Status (*)(const Args& args, const ng_call& call, ng_plan* report);

template <class Args>
Status call_operation(Operation<Args> operation, const Args* args, const ng_call* call,
                      ng_plan* report) {
  Args whole_args;
  NG_TRY(read_struct("args", args, whole_args));
  ng_call whole_call{};
  if (call != nullptr) NG_TRY(read_struct("call", call, whole_call));
  return operation(whole_args, whole_call, report);
}

// The body of every ng_<op>.
template <class Args>
ng_status run_operation(Operation<Args> operation, const Args* args, const ng_call* call) noexcept {
  return guarded([&] { return call_operation(operation, args, call, nullptr); });
}

// The body of every ng_<op>_plan.
template <class Args>
ng_status plan_operation(Operation<Args> operation, const Args* args, const ng_call* call,
                         ng_plan* plan) noexcept {
  const auto fill = [&](ng_plan& report) -> Status {
    const ng_device_info* const given_device = report.device;
    ng_device_info device;
    if (given_device != nullptr) {
      NG_TRY(read_struct("plan.device", given_device, device));
      report.device = &device;
    }
    Status status = call_operation(operation, args, call, &report);
    report.device = given_device;
    return status;
  };
  return guarded([&] { return update_struct("plan", plan, fill); });
}

}  // namespace ng::api
