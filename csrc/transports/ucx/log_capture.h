#pragma once

#include <ucs/type/status.h>

#include <string>

namespace rankwise::transports::ucx {

/// UCX prints its errors on stdout. While a LogCapture exists, those of this thread are kept for
/// our own messages instead, unless UCX_LOG_LEVEL asks for them. An MPI that shares UCX is still
/// heard.
class LogCapture {
 public:
  LogCapture();
  ~LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;

  /// The status in words, with what UCX has said since the outermost LogCapture began.
  static std::string explain(ucs_status_t status);

  /// Throws std::runtime_error unless the status is good.
  static void check(ucs_status_t status);
};

}  // namespace rankwise::transports::ucx
