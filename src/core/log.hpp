// Messages for the caller's handler. The library itself prints nothing.
#pragma once

#include <cstdint>
#include <string>

#include "narrowgemm/base.h"

namespace ng {

using LogHandler = void (*)(int32_t level, const char* message);

void set_log_handler(LogHandler handler, int32_t min_level);
bool is_logged(ng_log_level level);
void log_message(ng_log_level level, const std::string& message);

}  // namespace ng
