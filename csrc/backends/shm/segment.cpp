// Rank 0 makes the file and passes it to each other rank. Only the group can compute the names of
// their sockets, and the proof.

#include "backends/shm/segment.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include "backends/shm/fd_passing.h"
#include "backends/shm/p2p_rings.h"
#include "backends/shm/shared_file.h"

namespace rankwise::backends::shm {
namespace {

Fd share_file(const Setup& setup, std::size_t bytes) {
  const auto name = [&](int rank) { return setup.sign(fmt::format("shm socket {}", rank)); };
  const std::string proof = setup.sign("shm proof");
  if (setup.rank != 0) {
    const FdReceiver receiver(name(setup.rank), proof);
    setup.barrier("shm sockets");
    for (const Deadline deadline(setup.timeout); !deadline.passed(); setup.check()) {
      if (Fd file = receiver.receive(kWaitSlice)) return file;
    }
    throw TimeoutError("the group's first rank did not send the shared memory in time");
  }
  Fd file = create_shared_file("rankwise", bytes);
  setup.barrier("shm sockets");
  for (int rank = 1; rank < setup.size; ++rank) {
    const bool sent = poll_until(Deadline(setup.timeout), [&] {
      setup.check();
      return try_send_fd(file, name(rank), proof);
    });
    if (!sent) throw Error(fmt::format("cannot pass shared memory to rank {}", rank));
  }
  return file;
}

}  // namespace

Segment::Segment(const Setup& setup, WaitMode known)
    : ranks_(setup.size),
      nodes_(sizeof(ControlBlock) + 2 * sizeof(StepBarrier::Header) * ranks_),
      resources_(nodes_ + sizeof(CombiningTree::Node) * CombiningTree::nodes_for(ranks_)),
      front_(whole_pages(resources_ + sizeof(HostResources) * ranks_)),
      per_rank_(whole_pages(2 * StepBarrier::kBufferBytes + P2PRings::bytes_per_rank(ranks_))) {
  if (ranks_ > kMaxRanks) {
    throw RendezvousError(
        fmt::format("the group has {} ranks on one host; the limit is {}", ranks_, kMaxRanks));
  }
  const std::size_t bytes = front_ + ranks_ * per_rank_;
  const HostResources mine = HostResources::of_this_thread(known);
  const Fd file = share_file(setup, bytes);
  data_ = map_shared_file(file, bytes, PROT_READ | PROT_WRITE);
  madvise(data_.get(), bytes, MADV_DONTFORK);
  reserve(file, 0, front_);
  reserve(file, front_ + setup.rank * per_rank_, per_rank_);
  resources()[setup.rank] = mine;
  setup.barrier("shm reserved");
}

StepBarrier::Memory Segment::steps() const {
  return {reinterpret_cast<StepBarrier::Header*>(&control() + 1),
          reinterpret_cast<CombiningTree::Node*>(data_.get() + nodes_), per_rank(0),
          control().event_count};
}

std::span<HostResources> Segment::resources() const {
  return {reinterpret_cast<HostResources*>(data_.get() + resources_),
          static_cast<std::size_t>(ranks_)};
}

std::vector<Locality> Segment::localities() const {
  std::vector<Locality> found;
  for (const HostResources& rank : resources()) found.push_back(rank.locality);
  return found;
}

}  // namespace rankwise::backends::shm
