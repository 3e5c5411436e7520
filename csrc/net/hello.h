#pragma once

#include <string>
#include <string_view>

#include "base/process.h"
#include "rankwise/error.h"
#include "rankwise/runtime.h"

namespace rankwise::net {

/// What a client says about itself in its first frame, once TLS has proved the secret. The server
/// answers with a Welcome, which has its own Process.
struct ClientInfo {
  Process process;
  Seconds heartbeat_timeout{};

  std::string hello() const { return encode(process, heartbeat_timeout.count()); }

  static ClientInfo from_hello(std::string_view hello) {
    Reader in(hello);
    ClientInfo client_info{in.get<Process>(), Seconds{in.get<double>()}};
    if (!(client_info.heartbeat_timeout.count() > 0)) throw Error("the heartbeat timeout is bad");
    return client_info;
  }
};

}  // namespace rankwise::net
