// Plays thousands of ranks that form a shm+tcp group, each on a socket of its own, for store.py.
// It speaks the store's private protocol, since a real rank would need a process.
//
// usage: rankwise-store-load PORT RANKS
// It prints the seconds and the bytes downloaded, and stays connected until its input ends.

#include <fcntl.h>
#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <iostream>

#include "coordinator/connect.h"
#include "coordinator/protocol.h"
#include "net/frame.h"

namespace rankwise {
namespace {

using net::FrameKind;

using coordinator::Topic;

constexpr int kRanksPerHost = 8;
constexpr std::size_t kAddressBytes = 64;

class Joiner {
 public:
  Joiner(int port, const net::Key& key) : tls_(net::TlsSession::Client, key) {
    std::string why;
    socket_ = net::connect_to({"127.0.0.1", port}, Deadline(Seconds{10}), why);
    if (!socket_) throw Error("cannot connect: " + why);
    fcntl(socket_.get(), F_SETFL, 0);
    // A real client sets this too. Without it, the hello waits 40 ms behind the handshake.
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    for (std::string output; !tls_.is_established(); output.clear()) {
      const bool is_over = tls_.handshake(input_, output);
      write(output);
      if (!is_over) download();
    }
    send(FrameKind::Hello, net::ClientInfo{Process::self(), Seconds{600}}.hello());
    receive(FrameKind::Welcome);
  }

  void send(FrameKind kind, const std::string& payload) {
    const std::string header = encode(std::uint64_t{payload.size()}, kind, ++id_);
    std::string output;
    tls_.encrypt(std::array<std::string_view, 2>{header, payload}, output);
    write(output);
  }

  std::string receive(FrameKind kind) {
    net::FrameHeader header;
    read(&header, sizeof header);
    std::string payload(header.size, '\0');
    read(payload.data(), payload.size());
    if (header.kind == FrameKind::Rejection) decode<Failure>(payload).raise();
    return header.kind == kind ? payload : receive(kind);
  }

  std::size_t downloaded() const { return downloaded_; }

 private:
  void write(std::string_view bytes) {
    if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes))
      throw_errno("send");
  }

  void download() {
    const ssize_t size = recv(socket_.get(), buffer_.data(), buffer_.size(), 0);
    if (size <= 0) throw Error("the store has closed the connection");
    input_ = {buffer_.data(), static_cast<std::size_t>(size)};
    downloaded_ += size;
  }

  void read(void* to, std::size_t size) {
    std::span room(static_cast<char*>(to), size);
    while (!(room = room.subspan(tls_.decrypt(input_, room))).empty()) download();
  }

  Fd socket_;
  net::TlsSession tls_;
  std::array<char, 4096> buffer_{};
  std::string_view input_;
  std::uint32_t id_ = 0;
  std::size_t downloaded_ = 0;
};

void barrier(std::deque<Joiner>& ranks, const std::string& name) {
  const int count = static_cast<int>(ranks.size());
  for (int rank = 0; rank < count; ++rank) {
    const coordinator::BarrierRequest request{name, rank, count, ""};
    ranks[rank].send(FrameKind::Request, encode(Topic::Barrier, request));
  }
  for (Joiner& rank : ranks) rank.receive(FrameKind::Reply);
}

/// Each leader swaps addresses with about log2(hosts) others.
void swap_addresses(std::deque<Joiner>& ranks) {
  const int hosts = static_cast<int>(ranks.size()) / kRanksPerHost;
  for (int host = 0; host < hosts; ++host) {
    for (int span = 1; span < hosts; span *= 2) {
      const int receiver = (host + span) % hosts * kRanksPerHost;
      ranks[host * kRanksPerHost].send(
          FrameKind::Notification,
          encode(Topic::PeerMessage, receiver, "world", std::string(kAddressBytes, 'a')));
    }
  }
  for (int host = 0; host < hosts; ++host) {
    for (int span = 1; span < hosts; span *= 2)
      ranks[host * kRanksPerHost].receive(FrameKind::Notification);
  }
}

void run(int port, int count) {
  const auto start = Clock::now();
  std::deque<Joiner> ranks;
  const net::Key key{net::find_secret(std::nullopt)};
  for (int rank = 0; rank < count; ++rank) {
    const coordinator::JoinRequest join_request{std::string(version()), rank, count, "auto",
                                                fmt::format("{:60}", rank / kRanksPerHost)};
    ranks.emplace_back(port, key).send(FrameKind::Request, encode(Topic::Join, join_request));
  }
  for (Joiner& rank : ranks) {
    const auto job_info = decode<coordinator::JobInfo>(rank.receive(FrameKind::Reply));
    if (job_info.view.hosts.front().ranks != std::min(count, kRanksPerHost))
      throw Error("the view has the wrong hosts");
  }
  barrier(ranks, "world: shm sockets");
  barrier(ranks, "world: shm reserved");
  swap_addresses(ranks);
  barrier(ranks, "world: connected");

  std::size_t downloaded = 0;
  for (const Joiner& rank : ranks) downloaded += rank.downloaded();
  std::cout << Seconds(Clock::now() - start).count() << ' ' << downloaded << std::endl;
  std::cin.get();
  for (Joiner& rank : ranks) rank.send(FrameKind::Goodbye, "");
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument("usage: rankwise-store-load PORT RANKS");
    rankwise::run(std::stoi(argv[1]), std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
