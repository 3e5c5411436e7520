#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/process.h"
#include "net/tls.h"

namespace rankwise::transports::tcp {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

class Connection;

/// What all the streams of a transport share. Only one stream is used at a time, so the memory for
/// ciphertext does not grow with the number of peers, and stays in the cache.
struct StreamContext {
  static constexpr std::size_t kInputBytes = std::size_t{64} << 10;

  net::Key key;
  bool encrypts_arrays = true;
  Seconds keepalive{};
  Fd epoll;
  std::unique_ptr<char[]> input = std::make_unique_for_overwrite<char[]>(kInputBytes);
  std::string output{};
};

/// One socket that never blocks, and its TLS session. After the handshake, each run of bytes is
/// either encrypted or clear, as both ends know. An error of the socket is kept, so that what has
/// arrived can still be read. One of TLS is thrown.
class Stream {
 public:
  /// While one exists, read() may make one system call.
  class Reading {
   public:
    explicit Reading(Stream& stream) : stream_(stream) { stream_.may_receive_ = true; }
    ~Reading() { stream_.keep_input(); }
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;

   private:
    Stream& stream_;
  };

  Stream(StreamContext& context, Fd socket, net::TlsSession::Role role);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// Takes what epoll has reported, which it does only once for each change.
  void on_events(std::uint32_t events);
  /// Makes the next read() try the socket, which saves asking epoll first.
  void expect_input() { readable_ = true; }

  bool may_have_input() const { return readable_ || !input_.empty(); }

  /// Advances the handshake, and returns whether it is over. It needs a Reading.
  bool handshake();

  /// Returns how much of `room` it has filled. It needs a Reading.
  std::size_t read(Bytes room, bool encrypted);

  /// Sends what an earlier write() has left over, and returns whether all of that has gone.
  bool flush();
  /// Call it only after flush() has returned true. It takes all of `header`, and returns how much
  /// of `body` it has taken. A header is encrypted if arrays are.
  std::size_t write(ConstBytes header, ConstBytes body, bool encrypted);

  /// The number of system calls that have moved bytes.
  std::uint64_t transfers() const { return transfers_; }
  bool has_written() const { return has_written_; }
  bool has_failed() const { return error_ != 0; }
  /// Whether it was the other process that closed it, rather than the network or its kernel.
  bool was_dropped() const;
  std::string error_text() const;

  /// Whether the other host has owed an acknowledgement for that long. Its kernel gives those even
  /// while its process is stopped, so only the link can be at fault.
  bool is_unanswered_for(Seconds time) const;

  Connection* owner = nullptr;  ///< It is null until the dialing end has said what it is for.

 private:
  static constexpr int kClosed = -1;

  std::size_t receive(char* room, std::size_t size);
  bool refill(std::size_t size);
  void keep_input();
  std::size_t send(std::string_view first, std::string_view second = {});
  void send_or_keep(std::string_view bytes);

  StreamContext& context_;
  Fd socket_;
  net::TlsSession tls_;
  std::string_view input_;  ///< It lies in the shared buffer, or in `kept_`.
  bool is_input_shared_ = false;
  std::string kept_;
  std::string unsent_;
  std::size_t sent_of_unsent_ = 0;
  bool readable_ = true;
  bool writable_ = true;
  bool hung_up_ = false;
  bool is_lost_ = false;  ///< Whether input was dropped for lack of memory.
  bool has_written_ = false;
  bool may_receive_ = false;
  int error_ = 0;
  std::uint64_t transfers_ = 0;
};

}  // namespace rankwise::transports::tcp
