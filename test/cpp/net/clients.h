#pragma once

// Clients of a test's own loopback server that the public API cannot make.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <array>
#include <cerrno>
#include <memory>
#include <optional>
#include <string>

#include "net/client.h"
#include "support.h"

namespace rankwise::test {

inline net::Endpoint loopback(int port = 0) { return {"127.0.0.1", port}; }

/// What a server has that was given no token.
inline net::Key usual_key() { return {net::find_secret(std::nullopt)}; }

/// A process other than this one, as a server sees it.
inline Process other_process(int pid) { return {"node-b", pid, 1}; }

inline std::unique_ptr<net::Client> connect_as(const Process& process, int port,
                                               Seconds heartbeat_timeout = kPatience) {
  std::string why;
  auto client = net::Client::connect(std::make_shared<net::Loop>(), loopback(port),
                                     {usual_key(), {process, heartbeat_timeout}, 1 << 20},
                                     Deadline(kPatience), why);
  if (!client) throw std::runtime_error("cannot connect: " + why);
  return client;
}

inline std::string framed(net::FrameKind kind, const std::string& payload, std::uint32_t id = 1) {
  return encode(std::uint64_t{payload.size()}, kind, id) + payload;
}

/// A blocking socket that does only what the test tells it to: no heartbeats and no goodbye. Its
/// bytes are encrypted from start_tls() on.
class RawSocket {
 public:
  explicit RawSocket(Fd socket) : socket_(std::move(socket)) {
    const timeval limit{static_cast<time_t>(kPatience.count()), 0};
    if (fcntl(socket_.get(), F_SETFL, 0) != 0 ||
        setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
        setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0) {
      throw std::runtime_error("the test has no connection");
    }
  }

  static RawSocket to(int port) {
    std::string why;
    return RawSocket(net::connect_to(loopback(port), Deadline(kPatience), why));
  }

  void send(std::string_view bytes) const {
    std::string sealed;
    if (is_encrypted()) tls_->encrypt({&bytes, 1}, sealed);
    write(is_encrypted() ? sealed : bytes);
  }

  /// Returns nothing if the connection ends first.
  std::optional<std::string> read(std::size_t size) const {
    std::string bytes(size, '\0');
    for (std::span<char> room = bytes;;) {
      std::string_view input = input_;
      std::size_t got = 0;
      if (is_encrypted()) {
        got = tls_->decrypt(input, room);
      } else {
        input.remove_prefix(got = input.copy(room.data(), room.size()));
      }
      input_.erase(0, input_.size() - input.size());
      if ((room = room.subspan(got)).empty()) return bytes;
      if (!download()) return std::nullopt;
    }
  }

  /// Reads until the other end closes.
  void await_end() const {
    while (download()) {
    }
  }

  void start_tls(const net::Key& key = usual_key()) const {
    tls_ = std::make_unique<net::TlsSession>(net::TlsSession::Client, key);
    for (;;) {
      std::string_view input = input_;
      std::string output;
      const bool is_over = tls_->handshake(input, output);
      input_.erase(0, input_.size() - input.size());
      write(output);
      if (is_over) return;
      if (!download()) throw std::runtime_error("the other end has hung up on the handshake");
    }
  }

  /// The next frame that is not a heartbeat, or nothing if the connection ends first.
  std::optional<net::Frame> receive() const {
    for (const Deadline deadline(kPatience); !deadline.passed();) {
      const auto header = read(sizeof(net::FrameHeader));
      if (!header) return std::nullopt;
      Reader in(*header);
      const auto payload = read(in.get<std::uint64_t>());
      if (!payload) return std::nullopt;
      net::Frame frame{in.get<net::FrameKind>(), in.get<std::uint32_t>(), *payload};
      if (frame.kind != net::FrameKind::Ping) return frame;
    }
    throw std::runtime_error("the other end sends only heartbeats");
  }

  /// The payload of the next frame, which must be of that kind.
  std::string expect(net::FrameKind kind) const {
    const auto frame = receive();
    if (!frame || frame->kind != kind) throw std::runtime_error("the wrong frame, or none, came");
    return frame->payload;
  }

  void shake_hands(const Process& process, Seconds heartbeat_timeout = kPatience) const {
    start_tls();
    send(framed(net::FrameKind::Hello, net::ClientInfo{process, heartbeat_timeout}.hello()));
    expect(net::FrameKind::Welcome);
  }

 private:
  bool is_encrypted() const { return tls_ && tls_->is_established(); }

  void write(std::string_view bytes) const {
    EXPECT_EQ(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  bool download() const {
    std::array<char, 1 << 16> room;
    const ssize_t got = recv(socket_.get(), room.data(), room.size(), 0);
    if (got < 0 && errno == EAGAIN) throw std::runtime_error("the other end is silent");
    if (got > 0) input_.append(room.data(), got);
    return got > 0;
  }

  mutable std::unique_ptr<net::TlsSession> tls_;
  mutable std::string input_;
  Fd socket_;
};

}  // namespace rankwise::test
