#pragma once

#include <ucs/type/status.h>

#include <string>

namespace rankwise::backends::ucx {

/// UCX prints its errors on stdout. While a Hush exists, those of this thread are kept for our own
/// messages instead, unless UCX_LOG_LEVEL asks for them. An MPI that shares UCX is still heard.
class Hush {
 public:
  Hush();
  ~Hush();
  Hush(const Hush&) = delete;
  Hush& operator=(const Hush&) = delete;

  /// The status in words, with what UCX has said since the outermost Hush began.
  static std::string explain(ucs_status_t status);

  /// Throws std::runtime_error unless the status is good.
  static void check(ucs_status_t status);
};

}  // namespace rankwise::backends::ucx
