#pragma once

// What a TCPStore client and a joining rank have in common.

#include <fmt/core.h>

#include <string>

#include "base/environment.h"
#include "net/client.h"
#include "store/request.h"

namespace rankwise::store {

inline net::Client::Options client_options(std::string token) {
  return {std::move(token), {Process::self(), env::heartbeat_timeout()}, kMaxFrameBytes};
}

inline std::string unreachable(const net::Endpoint& store, const Deadline& deadline,
                               std::string_view why) {
  return fmt::format("could not reach the store at {} within {:g} s: {}", store.describe(),
                     deadline.timeout().count(), why);
}

}  // namespace rankwise::store
