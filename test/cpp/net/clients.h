#pragma once

// Clients of a test's own loopback server that the public API cannot make.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <cerrno>
#include <memory>
#include <optional>
#include <string>

#include "net/client.h"
#include "support.h"

namespace rankwise::test {

inline net::Endpoint loopback(int port = 0) { return {"127.0.0.1", port}; }

/// A process other than this one, as a server sees it.
inline Process other_process(int pid) { return {"node-b", pid, 1}; }

inline std::unique_ptr<net::Client> connect_as(const Process& process, int port,
                                               Seconds heartbeat_timeout = kPatience) {
  std::string why;
  auto client =
      net::Client::connect(std::make_shared<net::Loop>(), loopback(port),
                           {"", {process, heartbeat_timeout}, 1 << 20}, Deadline(kPatience), why);
  if (!client) throw std::runtime_error("cannot connect: " + why);
  return client;
}

inline std::string framed(net::FrameKind kind, const std::string& payload, std::uint32_t id = 1) {
  return encode(std::uint64_t{payload.size()}, kind, id) + payload;
}

/// A blocking socket that does only what the test tells it to: no heartbeats and no goodbye.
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
    EXPECT_EQ(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  /// Returns nothing if the connection ends first.
  std::optional<std::string> read(std::size_t size) const {
    std::string bytes(size, '\0');
    for (std::size_t done = 0; done < size;) {
      const ssize_t got = recv(socket_.get(), &bytes[done], size - done, 0);
      if (got < 0 && errno == EAGAIN) throw std::runtime_error("the other end is silent");
      if (got <= 0) return std::nullopt;
      done += got;
    }
    return bytes;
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
    net::Handshake handshake("");
    send(framed(net::FrameKind::Hello,
                handshake.hello(expect(net::FrameKind::Challenge), {process, heartbeat_timeout})));
    handshake.accept_welcome(expect(net::FrameKind::Welcome));
  }

 private:
  Fd socket_;
};

}  // namespace rankwise::test
