#include "core/status.hpp"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace ng {

// A macro, because only the variadic function itself can start its argument list.
#define NG_FORMAT_INTO(text, pattern)                               \
  std::array<char, 1024> text{};                                    \
  va_list arguments;                                                \
  va_start(arguments, pattern);                                     \
  std::vsnprintf((text).data(), (text).size(), pattern, arguments); \
  va_end(arguments)

std::string format(const char* pattern, ...) {
  NG_FORMAT_INTO(text, pattern);
  return text.data();
}

Status invalid_argument(const char* pattern, ...) {
  NG_FORMAT_INTO(text, pattern);
  return {NG_INVALID_ARGUMENT, text.data()};
}

Status unsupported(const char* pattern, ...) {
  NG_FORMAT_INTO(text, pattern);
  return {NG_UNSUPPORTED, text.data()};
}

Status runtime_error(const char* pattern, ...) {
  NG_FORMAT_INTO(text, pattern);
  return {NG_RUNTIME_ERROR, text.data()};
}

}  // namespace ng
