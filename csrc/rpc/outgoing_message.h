#pragma once

// On the wire a message is a Part frame for each of its parts, and then a Notification with its
// header.

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "base/serialize.h"
#include "net/connection.h"
#include "rankwise/detail/node.h"

namespace rankwise::rpc {

struct MessageHeader {
  /// An AbandonedCall is one whose caller stopped waiting while its parts were being sent.
  enum Kind : std::uint8_t { Call, Result, Raised, AbandonedCall };

  Kind kind = Call;
  std::uint64_t id = 0;
  int depth = 0;
  std::string handler{};

  RANKWISE_FIELDS(kind, id, depth, handler)
};

std::size_t bytes_in(const detail::Message& message);

/// A message as frames.
class OutgoingMessage final : public net::Frames {
 public:
  OutgoingMessage(const MessageHeader& header, detail::Message message);
  ~OutgoingMessage() override;

  /// The future is ready once the message's memory is free again, and is not valid if it was
  /// copied.
  std::future<void> released() { return released_ ? released_->get_future() : std::future<void>(); }

  /// Marks a call as abandoned, unless all its parts have been encrypted. The header goes last, so
  /// the mark reaches the callee if any part can still change. Call it on the loop's thread.
  void abandon();

 private:
  std::vector<net::FrameHeader> headers_;
  std::string bytes_;
  std::shared_ptr<const void> owner_;
  std::optional<std::promise<void>> released_;
};

}  // namespace rankwise::rpc
