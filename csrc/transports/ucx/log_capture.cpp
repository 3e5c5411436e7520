#include "transports/ucx/log_capture.h"

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

// It relies on those above.
#include <ucs/debug/log_def.h>

namespace rankwise::transports::ucx {
namespace {

thread_local int captures = 0;
thread_local std::array<char, 512> first_message{};

ucs_log_func_rc_t listen(const char* /*file*/, unsigned /*state*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  if (captures == 0 || level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  if (first_message[0] == '\0' && level <= UCS_LOG_LEVEL_WARN) {
    std::vsnprintf(first_message.data(), first_message.size(), format, arguments);
  }
  return std::getenv("UCX_LOG_LEVEL") != nullptr ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

[[gnu::constructor]] void start_listening() { ucs_log_push_handler(listen); }

}  // namespace

LogCapture::LogCapture() {
  if (captures++ == 0) first_message[0] = '\0';
}

LogCapture::~LogCapture() { --captures; }

std::string LogCapture::explain(ucs_status_t status) {
  std::string words = ucs_status_string(status);
  for (const char* name : {"UCX_TLS", "UCX_NET_DEVICES"}) {
    const char* value = status == UCS_ERR_UNREACHABLE ? std::getenv(name) : nullptr;
    if (value != nullptr) words += std::string(", with ") + name + "=" + value;
  }
  return first_message[0] == '\0' ? words : words + " (" + first_message.data() + ")";
}

void LogCapture::check(ucs_status_t status) {
  if (status != UCS_OK) throw std::runtime_error(explain(status));
}

}  // namespace rankwise::transports::ucx
