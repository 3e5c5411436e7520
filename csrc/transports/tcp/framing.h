#pragma once

// A connection has one stream, and gets more for long messages. Every header goes on the first, in
// the order of the sends. A message follows its header there, or else is cut into one stripe for
// each stream. The other streams carry nothing but stripes, in the order of their headers.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

#include "transports/interface/transport.h"

namespace rankwise::transports::tcp {

/// A cloud caps one flow at a quarter or less of what its fast instances can send.
inline constexpr int kStreams = 4;

/// From this size on, a message is striped if it can be, and stays in the socket until its receive
/// is posted. A shorter one is buffered.
inline constexpr std::size_t kLongBytes = std::size_t{256} << 10;

struct Header {
  enum Kind : std::uint8_t {
    Message,
    Flush,         ///< The receiver answers once it has all the earlier messages.
    Flushed,       ///< This is that answer.
    StreamsReady,  ///< The dialing end has connected all the streams.
  };

  std::uint64_t size = 0;
  Kind kind = Message;
  std::uint8_t channel = 0;
  std::uint8_t striped = 0;
  std::uint8_t encrypted = 0;
  std::uint32_t unused = 0;
};

/// The dialing end sends this on each new stream, and gets one byte back.
struct Hello {
  std::uint64_t connection = 0;  ///< The id of the accepting end's connection.
  std::uint64_t stream = 0;
};

/// A send or a receive, as the Sender and the Receiver see it.
struct Operation {
  std::span<std::byte> bytes;
  int channel = 0;
  int parts_left = 1;
  std::atomic<std::size_t> moved{0};
  std::atomic<Request::State> state{Request::Pending};

  void add_moved(std::size_t size) {
    moved.store(moved.load(std::memory_order_relaxed) + size, std::memory_order_relaxed);
  }
};

template <class Span>
Span stripe(Span message, int stream) {
  const std::size_t size = (message.size() + kStreams - 1) / kStreams;
  const std::size_t start = stream * size;
  return message.subspan(start, std::min(size, message.size() - start));
}

}  // namespace rankwise::transports::tcp
