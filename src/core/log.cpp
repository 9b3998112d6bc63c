#include "core/log.hpp"

#include <atomic>

namespace ng {
namespace {

std::atomic<LogHandler> current_handler{nullptr};
std::atomic<int32_t> current_level{NG_LOG_WARNING};

}  // namespace

void set_log_handler(LogHandler handler, int32_t min_level) {
  current_level = min_level;
  current_handler = handler;
}

bool is_logged(ng_log_level level) { return current_handler != nullptr && level >= current_level; }

void log_message(ng_log_level level, const std::string& message) {
  const LogHandler handler = current_handler;
  if (handler != nullptr && level >= current_level) handler(level, message.c_str());
}

}  // namespace ng
