#include "api/boundary.hpp"

#include <span>

#include "core/text.hpp"

namespace ng::api {
namespace {

// No struct will grow this far, so a larger size was never set.
constexpr size_t kMaxStructBytes = 16384;

// A fixed buffer, so that running out of memory can be reported too.
thread_local char error_text[1024];

}  // namespace

const char* last_error() noexcept { return error_text; }

ng_status fail(ng_status code, const char* message) noexcept {
  copy_text(error_text, message);
  return code;
}

Status check_not_null(const char* name, const void* pointer) {
  return pointer != nullptr ? Status{} : invalid_argument("%s is null; it is required", name);
}

Status read_sized(const char* name, const void* given, void* copy, size_t known_bytes) {
  NG_TRY(check_not_null(name, given));
  const size_t size = *static_cast<const size_t*>(given);
  // Any other remainder would cut a member in two.
  if (size < sizeof(size_t) || size > kMaxStructBytes || size % alignof(size_t) != 0) {
    return invalid_argument("%s.size is %zu; it should be the struct's sizeof, %zu", name, size,
                            known_bytes);
  }
  const size_t shared = std::min(size, known_bytes);
  const auto unknown = std::span(static_cast<const char*>(given), size).subspan(shared);
  if (std::ranges::any_of(unknown, [](char byte) { return byte != 0; })) {
    return unsupported(
        "%s sets fields beyond the %zu bytes that this version of narrowgemm knows; they should be "
        "zero",
        name, known_bytes);
  }
  std::memcpy(copy, given, shared);
  std::memset(static_cast<char*>(copy) + shared, 0, known_bytes - shared);
  return {};
}

}  // namespace ng::api
