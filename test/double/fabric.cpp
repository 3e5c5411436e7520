#include "fabric.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <utility>

#include "machine.h"

namespace fake {
namespace {

constexpr int kPauseMilliseconds = 2;

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

template <class Action>
bool at_address(Action action, int socket, const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  (name + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return action(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

bool Fabric::connect(const std::string& name, int rank, int size) {
  const std::atomic<bool>& aborted = *aborted_;
  pollfd listener{open_socket(), POLLIN, 0};
  require(at_address(bind, listener.fd, name, rank) && listen(listener.fd, size) == 0,
          "a rank joins a communicator once");
  incoming_.assign(size, -1);
  for (int peer = 0; peer < size && !aborted; ++peer) {
    const int out = outgoing_.emplace_back(open_socket());
    while (!aborted && !at_address(::connect, out, name, peer))
      poll(nullptr, 0, kPauseMilliseconds);
    send(out, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  while (!aborted && std::ranges::count(incoming_, -1) > 0) {
    if (poll(&listener, 1, kPauseMilliseconds) <= 0) continue;
    const int in = accept4(listener.fd, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (recv(in, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) {
      incoming_[peer] = in;
    } else {
      ::close(in);
    }
  }
  ::close(listener.fd);
  return !aborted;
}

bool Fabric::transfer(std::vector<Move> moves) {
  for (const std::atomic<bool>& aborted = *aborted_;;) {
    std::erase_if(moves, [](const Move& move) { return move.bytes.empty(); });
    if (aborted || moves.empty()) return !aborted;
    std::vector<pollfd> blocked;
    std::set<int> busy;  // Each connection serves its oldest move.
    for (Move& move : moves) {
      const int socket = (move.sends ? outgoing_ : incoming_)[move.peer];
      if (!busy.insert(socket).second) continue;
      std::byte token{};
      const std::span<std::byte> bytes = move.cleared ? move.bytes : std::span(&token, 1);
      const bool writes = move.sends == move.cleared;
      const ssize_t moved =
          writes ? send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                 : recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (moved == 0 || (moved < 0 && errno != EAGAIN)) return false;
      if (moved < 0) {
        blocked.push_back({socket, static_cast<short>(writes ? POLLOUT : POLLIN), 0});
      } else if (std::exchange(move.cleared, true)) {
        move.bytes = move.bytes.subspan(moved);
      }
    }
    if (blocked.size() == busy.size()) poll(blocked.data(), blocked.size(), kPauseMilliseconds);
  }
}

void Fabric::leave_note() {
  for (const int socket : outgoing_) send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool Fabric::has_note() const {
  return std::ranges::any_of(incoming_, [](int socket) {
    char note = 0;
    return recv(socket, &note, 1, MSG_DONTWAIT | MSG_PEEK) == 1;
  });
}

void Fabric::close() {
  for (const auto* sockets : {&outgoing_, &incoming_}) {
    for (const int socket : *sockets) {
      if (socket >= 0) ::close(socket);
    }
  }
}

}  // namespace fake
