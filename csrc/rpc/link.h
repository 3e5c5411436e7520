#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "net/loop.h"
#include "rpc/call.h"
#include "rpc/outgoing_message.h"

namespace rankwise::rpc {

/// Behind a detail::Link.
struct LinkState {
  /// A call that the other end has not answered, even if it has timed out here.
  struct Unanswered {
    std::shared_ptr<CallState> state;
    std::string handler;
    int depth = 0;
    std::size_t bytes = 0;
  };
  struct Load {
    std::size_t calls = 0;
    std::size_t bytes = 0;
  };

  std::uint64_t number = 0;
  std::string name;
  std::vector<int> ranks;

  // On the loop's thread only.
  std::function<void(std::shared_ptr<const OutgoingMessage>)> write;  ///< Empty once it has ended.
  std::vector<detail::Block> parts;  ///< Of the message that is arriving.
  std::size_t part_bytes = 0;
  std::unordered_map<std::uint64_t, net::Timer> timers;

  // The CallTable's mutex guards these.
  std::optional<Failure> loss;
  std::unordered_map<std::uint64_t, Unanswered> unanswered;
  std::map<int, Load> loads;  ///< By depth.
};

}  // namespace rankwise::rpc
