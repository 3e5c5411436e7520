// Lays out the segment, and sends each collective to its scheme.

#include "backends/shm/shm.h"

#include <fmt/core.h>
#include <sched.h>

#include <bit>

#include "backends/shm/p2p_rings.h"
#include "backends/shm/copy_collectives.h"
#include "backends/shm/reducer.h"
#include "backends/shm/segment.h"

namespace rankwise::backends::shm {
namespace {

constexpr int kMaxRanks = 1024;

struct ControlBlock {
  alignas(kLine) EventCount event_count;
  /// A bit for each core that some rank may run on.
  alignas(kLine) std::array<std::atomic<std::uint64_t>, CPU_SETSIZE / 64> cores;
  std::array<CombiningTree::Node, CombiningTree::nodes_for(kMaxRanks)> tree;
};

/// The ControlBlock and all headers, then for each rank its two buffers and its mailboxes.
struct SegmentLayout {
  explicit SegmentLayout(int size)
      : ranks(size),
        front(whole_pages(sizeof(ControlBlock) + 2 * sizeof(StepBarrier::Header) * size)),
        per_rank(whole_pages(2 * StepBarrier::kBufferBytes + P2PRings::bytes_per_rank(size))) {}

  static std::size_t whole_pages(std::size_t bytes) { return (bytes + 4095) / 4096 * 4096; }
  std::size_t start_of(int rank) const { return front + rank * per_rank; }

  int ranks;
  std::size_t front;
  std::size_t per_rank;
};

class ShmBackend final : public Backend {
 public:
  ShmBackend(const Setup& setup, bool oversubscribed)
      : layout_(setup.size),
        segment_(setup, layout_.start_of(setup.size)),
        control_(*reinterpret_cast<ControlBlock*>(segment_.data())),
        oversubscribed_(reserve_and_count_cores(setup) < setup.size || oversubscribed),
        steps_(setup.rank, setup.size, setup.monitor,
               reinterpret_cast<StepBarrier::Header*>(&control_ + 1), control_.tree.data(),
               per_rank(0), control_.event_count, oversubscribed_),
        reducer_(steps_),
        epoch_(setup.rank, setup.size, per_rank(2 * StepBarrier::kBufferBytes)) {}

  std::string name() const override { return "shm"; }
  P2PChannel& p2p() override { return epoch_; }
  bool oversubscribed() const override { return oversubscribed_; }
  TimestampHook* timestamp_hook() override { return &steps_.timestamp_hook(); }

  void wake() override {
    control_.event_count.notify();
    epoch_.event_count().notify();
  }

  void run(const Collective& call) override {
    switch (call.kind) {
      case OpKind::Barrier:
        return steps_.step(call.signature);
      case OpKind::AllReduce:
      case OpKind::Reduce:
        return reducer_.reduce(call);
      case OpKind::ReduceScatter:
        return reducer_.reduce_scatter(call);
      case OpKind::Scatter:
      case OpKind::AllToAll:
        return scatter_or_all_to_all(steps_, call);
      default:
        return broadcast_or_gather(steps_, call);
    }
  }

 private:
  Slots per_rank(std::size_t offset) const {
    return {segment_.data() + layout_.front + offset, layout_.per_rank, layout_.ranks};
  }

  /// Reserves this rank's memory and waits for the others. Returns how many cores they all have.
  int reserve_and_count_cores(const Setup& setup) {
    segment_.reserve(0, layout_.front);
    segment_.reserve(layout_.start_of(setup.rank), layout_.per_rank);
    cpu_set_t mine;
    const bool known = sched_getaffinity(0, sizeof mine, &mine) == 0;
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (!known || CPU_ISSET(core, &mine)) control_.cores[core / 64] |= 1ULL << core % 64;
    }
    setup.meet("shm reserved", {});
    int cores = 0;
    for (const auto& word : control_.cores) cores += std::popcount(word.load());
    return cores;
  }

  SegmentLayout layout_;
  Segment segment_;
  ControlBlock& control_;
  bool oversubscribed_;
  StepBarrier steps_;
  Reducer reducer_;
  P2PRings epoch_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, bool oversubscribed) {
  if (setup.size > kMaxRanks) {
    throw RendezvousError(
        fmt::format("the group has {} ranks on one host; the limit is {}", setup.size, kMaxRanks));
  }
  return std::make_unique<ShmBackend>(setup, oversubscribed);
}

}  // namespace rankwise::backends::shm
