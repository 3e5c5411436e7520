#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "transports/tcp/framing.h"

namespace rankwise::transports::tcp {

/// Reads a connection's headers, and puts each message into its receive. It throws Error for a
/// header that breaks the rules, or a message that is longer than its receive.
class Receiver {
 public:
  /// The connection's side of it.
  class Owner {
   public:
    virtual ~Owner() = default;

    /// Returns how much of `room` it has filled, or 0 if nothing more can be had now.
    virtual std::size_t read(int stream, std::span<std::byte> room, bool encrypted) = 0;
    /// It gets each header that is not that of a short message, once that header takes effect.
    virtual void on_header(const Header& header) = 0;
    virtual void on_done(Operation& receive) = 0;
  };

  /// If `always_encrypted`, headers are too, and a message that is not is refused.
  Receiver(Owner& owner, bool always_encrypted)
      : owner_(owner), always_encrypted_(always_encrypted) {}

  void post(Operation& receive);

  /// Reads from a stream for as long as it has bytes, and they have a place. Returns whether
  /// anything happened.
  bool advance(int stream);

  /// Whether that stream has bytes to come.
  bool expects(int stream) const { return !targets_[stream].empty(); }
  /// Whether a long message waits for its receive.
  bool is_held_up() const { return header_bytes_ == sizeof header_; }

  /// Forgets the receives that have not finished, and returns them. Buffered messages stay.
  std::vector<Operation*> take_unfinished();

 private:
  /// Where a stream's next bytes go.
  struct Target {
    Operation* receive;  ///< It is null while they go to `arriving_`.
    std::span<std::byte> rest;
    bool encrypted;
  };

  struct Buffered {
    std::unique_ptr<std::byte[]> bytes;
    std::size_t size = 0;
  };

  bool begin_frame();
  void begin_message(Operation& receive);
  void finish_target(int stream);
  static void require_room(const Operation& receive, std::size_t size);

  Owner& owner_;
  bool always_encrypted_;
  Header header_;  ///< It stays while its message is read from the first stream.
  std::size_t header_bytes_ = 0;
  std::array<std::deque<Target>, kStreams> targets_;
  std::array<std::deque<Operation*>, kChannels> posted_;
  std::array<std::deque<Buffered>, kChannels> unexpected_;
  Buffered arriving_;
};

}  // namespace rankwise::transports::tcp
