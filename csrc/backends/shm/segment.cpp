// Rank 0 makes a memfd and sends it to each other rank's datagram socket. The sockets have abstract
// names that only the group can compute, and are bound before anything is sent, so no stranger can
// receive the memory. A stranger could send to them, so the datagram carries a proof.

#include "backends/shm/segment.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "backends/shm/p2p_rings.h"
#include "base/failure.h"
#include "base/limits.h"

namespace rankwise::backends::shm {
namespace {

sockaddr_un address_of(const Setup& setup, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  const std::string name = "rankwise-" + setup.sign(fmt::format("shm socket {}", rank));
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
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

void send_file(const Setup& setup, const Fd& file, int rank) {
  FdMessage datagram(setup.sign("shm proof"));
  sockaddr_un address = address_of(setup, rank);
  datagram.message.msg_name = &address;
  datagram.message.msg_namelen = sizeof address;
  auto* rights = reinterpret_cast<cmsghdr*>(datagram.control.data());
  *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);

  const Fd socket = open_socket();
  int error = 0;
  const bool sent = poll_until(Deadline(setup.timeout), [&] {
    setup.check();
    error = sendmsg(socket.get(), &datagram.message, 0) < 0 ? errno : 0;
    // A refusal may mean that the rank has died, which the next check will say.
    return error != EAGAIN && error != ETOOMANYREFS && error != ECONNREFUSED;
  });
  errno = error;
  if (!sent || error != 0) throw_errno(fmt::format("pass shared memory to rank {}", rank));
}

Fd receive_file(const Setup& setup, const Fd& socket) {
  const std::string proof = setup.sign("shm proof");
  for (const Deadline deadline(setup.timeout); !deadline.passed(); setup.check()) {
    pollfd watched{socket.get(), POLLIN, 0};
    poll(&watched, 1, static_cast<int>(kWaitSlice.count()));
    FdMessage datagram(std::string(proof.size(), '\0'));
    if (recvmsg(socket.get(), &datagram.message, MSG_CMSG_CLOEXEC) < 0) continue;
    int fd = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&datagram.message)) {
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    }
    Fd file(fd);
    if (datagram.text != proof) continue;
    if (!file) throw Error("cannot receive shared memory: " + explain_errno(EMFILE));
    return file;
  }
  throw TimeoutError("the group's first rank did not send the shared memory in time");
}

Fd share_file(const Setup& setup, std::size_t bytes) {
  if (setup.rank != 0) {
    const Fd socket = open_socket();
    const sockaddr_un address = address_of(setup, setup.rank);
    if (bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw_errno("bind a Unix socket");
    }
    setup.barrier("shm sockets");
    return receive_file(setup, socket);
  }
  Fd file(memfd_create("rankwise", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw_errno("create shared memory");
  }
  setup.barrier("shm sockets");
  for (int rank = 1; rank < setup.size; ++rank) send_file(setup, file, rank);
  return file;
}

std::size_t whole_pages(std::size_t bytes) { return (bytes + 4095) / 4096 * 4096; }

/// Allocates a range now, near this rank, so that a lack of memory is an error and not a SIGBUS.
void reserve(const Fd& file, std::size_t offset, std::size_t bytes) {
  while (fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) throw_errno(fmt::format("reserve {} bytes of shared memory", bytes));
  }
}

}  // namespace

Segment::Segment(const Setup& setup, bool oversubscribed)
    : ranks_(setup.size),
      front_(whole_pages(sizeof(ControlBlock) + 2 * sizeof(StepBarrier::Header) * ranks_)),
      per_rank_(whole_pages(2 * StepBarrier::kBufferBytes + P2PRings::bytes_per_rank(ranks_))) {
  if (ranks_ > kMaxRanks) {
    throw RendezvousError(
        fmt::format("the group has {} ranks on one host; the limit is {}", ranks_, kMaxRanks));
  }
  const std::size_t bytes = front_ + ranks_ * per_rank_;
  const Fd file = share_file(setup, bytes);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED) throw_errno(fmt::format("map {} bytes of shared memory", bytes));
  data_.reset(static_cast<std::byte*>(mapped), [bytes](std::byte* data) { munmap(data, bytes); });
  madvise(mapped, bytes, MADV_DONTFORK);
  reserve(file, 0, front_);
  reserve(file, front_ + setup.rank * per_rank_, per_rank_);

  cpu_set_t mine;
  const bool known = sched_getaffinity(0, sizeof mine, &mine) == 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!known || CPU_ISSET(core, &mine)) control().cores[core / 64] |= 1ULL << core % 64;
  }
  if (oversubscribed) control().known_oversubscribed = true;
  setup.barrier("shm reserved");
}

bool Segment::oversubscribed() const {
  int count = 0;
  for (const auto& word : control().cores) count += std::popcount(word.load());
  return count < ranks_ || control().known_oversubscribed;
}

}  // namespace rankwise::backends::shm
