#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "rankwise/detail/block.h"

namespace rankwise::net {

enum class FrameKind : std::uint32_t {
  Hello = 1,
  Welcome,
  Request,
  Cancel,
  Reply,
  Rejection,     ///< A reply that holds a Failure.
  Notification,  ///< A message in either direction that gets no reply.
  Ping,
  Goodbye,
  Eviction,  ///< The sender has heard nothing for too long, and is closing the connection.
  Part,      ///< Bytes that belong to the next Notification, and get memory of their own.
};

struct FrameHeader {
  std::uint64_t size = 0;  ///< The size of the payload that follows.
  FrameKind kind{};
  std::uint32_t id = 0;  ///< Pairs a reply or a cancellation with its request.
};

struct Frame {
  FrameKind kind{};
  std::uint32_t id = 0;
  std::string payload;
  detail::Block block{};  ///< A Part uses this in place of `payload`.
};

/// Cuts a byte stream into frames. Memory in use grows with the bytes that have arrived, never with
/// the size that a header claims.
class FrameDecoder {
 public:
  explicit FrameDecoder(std::size_t limit) : limit_(limit) {}

  void set_limit(std::size_t limit) { limit_ = limit; }

  /// Consumes `bytes` up to the end of the next frame, and returns the frame if it is complete.
  /// Throws Error if the stream is not ours, or the frame is over the limit.
  std::optional<Frame> feed(std::string_view& bytes);

  /// Returns the rest of a Part's memory. Bytes that are read straight into it are fed without a
  /// copy.
  std::span<char> room() const { return {block_.data() + filled_, block_.size() - filled_}; }

 private:
  std::size_t limit_;
  FrameHeader header_;
  std::size_t header_bytes_ = 0;
  std::string payload_;
  detail::Block block_;
  std::size_t filled_ = 0;
};

}  // namespace rankwise::net
