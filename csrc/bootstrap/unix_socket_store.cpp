// Rank 0 listens on a socket that is named after the job, and writes the value to whoever connects.
// Anyone may use an abstract name, so each end asks the kernel which user the other belongs to.

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "base/failure.h"
#include "bootstrap/rendezvous_stores.h"
#include "net/secret.h"

namespace rankwise::bootstrap {
namespace {

Fd open_socket() {
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) throw_errno("open a Unix socket");
  return socket;
}

bool is_ours(const Fd& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

class UnixSocketStore final : public RendezvousStore {
 public:
  explicit UnixSocketStore(const std::string& job) {
    const std::string name = "rankwise-" + net::sign(std::to_string(geteuid()), job);
    name.copy(address_.sun_path + 1, sizeof address_.sun_path - 1);
  }

  ~UnixSocketStore() override { delete_key({}); }

  std::string get(const std::string& /*key*/, std::optional<Seconds> timeout) override {
    const Deadline deadline(timeout.value_or(Seconds{1}));
    const Fd socket = open_socket();
    if (connect(socket.get(), address(), sizeof address_) != 0) return {};
    if (!is_ours(socket)) {
      throw RendezvousError(
          "a process of another user holds this job's meeting place. Set MASTER_PORT to a free "
          "port, and the ranks will meet there.");
    }
    return net::receive(socket, kMaxAddressBytes, deadline);
  }

  /// A value disappears with its process, so one that exists is never replaced.
  std::string compare_set(const std::string& /*key*/, const std::string& /*expected*/,
                          const std::string& value) override {
    Fd socket = open_socket();
    if (bind(socket.get(), address(), sizeof address_) != 0) {
      if (errno != EADDRINUSE) throw_errno("bind a Unix socket");
      return get({}, std::nullopt);
    }
    if (listen(socket.get(), 1 << 16) != 0) throw_errno("listen on a Unix socket");
    listener_ = std::move(socket);
    thread_ = start_thread("rankwise-meet", [this, value] { serve(value); });
    return value;
  }

  bool delete_key(const std::string& /*key*/) override {
    if (!thread_.joinable()) return false;
    shutdown(listener_.get(), SHUT_RDWR);
    thread_.join();
    listener_ = {};
    return true;
  }

  /// Only this user can read the value, which is thus secret enough by itself.
  std::optional<std::string> secret() const override { return ""; }

 private:
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  void serve(const std::string& value) const {
    pollfd watched{listener_.get(), POLLIN, 0};
    while (poll(&watched, 1, -1) < 0 || (watched.revents & POLLHUP) == 0) {
      const Fd reader(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (reader && is_ours(reader)) send(reader.get(), value.data(), value.size(), MSG_NOSIGNAL);
    }
  }

  sockaddr_un address_{AF_UNIX, {}};
  Fd listener_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<RendezvousStore> unix_socket_store(const std::string& job) {
  return std::make_unique<UnixSocketStore>(job);
}

}  // namespace rankwise::bootstrap
