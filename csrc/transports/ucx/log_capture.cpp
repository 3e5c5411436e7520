#include "transports/ucx/log_capture.h"

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

// It relies on those above.
#include <ucs/debug/log_def.h>

namespace rankwise::backends::ucx {
namespace {

thread_local int hushes = 0;
thread_local std::array<char, 512> first_said{};

ucs_log_func_rc_t listen(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  if (hushes == 0 || level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  if (first_said[0] == '\0' && level <= UCS_LOG_LEVEL_WARN) {
    std::vsnprintf(first_said.data(), first_said.size(), format, arguments);
  }
  return std::getenv("UCX_LOG_LEVEL") != nullptr ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

[[gnu::constructor]] void start_listening() { ucs_log_push_handler(listen); }

}  // namespace

Hush::Hush() {
  if (hushes++ == 0) first_said[0] = '\0';
}

Hush::~Hush() { --hushes; }

std::string Hush::explain(ucs_status_t status) {
  std::string words = ucs_status_string(status);
  for (const char* name : {"UCX_TLS", "UCX_NET_DEVICES"}) {
    const char* value = status == UCS_ERR_UNREACHABLE ? std::getenv(name) : nullptr;
    if (value != nullptr) words += std::string(", with ") + name + "=" + value;
  }
  return first_said[0] == '\0' ? words : words + " (" + first_said.data() + ")";
}

void Hush::check(ucs_status_t status) {
  if (status != UCS_OK) throw std::runtime_error(explain(status));
}

}  // namespace rankwise::backends::ucx
