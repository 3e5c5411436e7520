#pragma once

#include <array>

#include "base/deadline.h"
#include "ranks.h"
#include "transports/interface/transport.h"

namespace rankwise::test {

using transports::Connection;
using transports::Content;
using transports::Request;

using Ends = std::array<std::unique_ptr<Connection>, 2>;

inline Request::State outcome(Request& request) {
  Request::State state{};
  for (const Deadline deadline(kPatience); !deadline.passed();) {
    if ((state = request.wait()) != Request::Pending) break;
  }
  return state;
}

inline void connect(const Ends& ends) {
  on_threads(2, [&](int end) {
    EXPECT_EQ(outcome(*ends[end]->connect(ends[1 - end]->address())), Request::Done);
  });
}

inline int port_of(const Connection& end) {
  const std::string place = end.describe(end.address());
  return std::stoi(place.substr(place.rfind(' ') + 1));
}

}  // namespace rankwise::test
