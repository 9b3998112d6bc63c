// Errors as values. A message names the argument, what it is and what it should be.
#pragma once

#include <string>

#include "narrowgemm/base.h"

namespace ng {

struct [[nodiscard]] Status {
  ng_status code = NG_OK;
  std::string message;

  bool ok() const { return code == NG_OK; }
};

#define NG_PRINTF __attribute__((format(printf, 1, 2)))

NG_PRINTF std::string format(const char* pattern, ...);
NG_PRINTF Status invalid_argument(const char* pattern, ...);
NG_PRINTF Status unsupported(const char* pattern, ...);
NG_PRINTF Status runtime_error(const char* pattern, ...);

#define NG_TRY(expression)                                      \
  do {                                                          \
    if (::ng::Status failure_ = (expression); !failure_.ok()) { \
      return failure_;                                          \
    }                                                           \
  } while (false)

}  // namespace ng
