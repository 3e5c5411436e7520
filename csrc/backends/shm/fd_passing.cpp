#include "backends/shm/fd_passing.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/failure.h"
#include "base/limits.h"

namespace rankwise::backends::shm {
namespace {

sockaddr_un address_of(std::string_view name) {
  sockaddr_un address{AF_UNIX, {}};
  ("rankwise-" + std::string(name)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

Fd open_socket() {
  Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) throw_errno("open a Unix socket");
  return socket;
}

/// A datagram with room for one descriptor.
struct FdMessage {
  explicit FdMessage(std::string contents) : text(std::move(contents)) {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  std::string text;
  iovec part{text.data(), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

FdReceiver::FdReceiver(std::string_view name, std::string proof)
    : socket_(open_socket()), proof_(std::move(proof)) {
  const sockaddr_un address = address_of(name);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_errno("bind a Unix socket");
  }
}

Fd FdReceiver::receive(std::chrono::milliseconds patience) const {
  pollfd watched{socket_.get(), POLLIN, 0};
  poll(&watched, 1, static_cast<int>(patience.count()));
  FdMessage datagram(std::string(proof_.size(), '\0'));
  if (recvmsg(socket_.get(), &datagram.message, MSG_CMSG_CLOEXEC) < 0) return {};
  int fd = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&datagram.message)) {
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  }
  Fd file(fd);
  if (datagram.text != proof_) return {};
  if (!file) throw Error("cannot receive shared memory: " + explain_errno(EMFILE));
  return file;
}

bool try_send_fd(const Fd& file, std::string_view name, std::string proof) {
  FdMessage datagram(std::move(proof));
  sockaddr_un address = address_of(name);
  datagram.message.msg_name = &address;
  datagram.message.msg_namelen = sizeof address;
  auto* rights = reinterpret_cast<cmsghdr*>(datagram.control.data());
  *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);

  const Fd socket = open_socket();
  if (sendmsg(socket.get(), &datagram.message, 0) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS || errno == ECONNREFUSED) return false;
  throw_errno("pass shared memory to another rank");
}

}  // namespace rankwise::backends::shm
