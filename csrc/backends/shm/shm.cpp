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

struct Commons {
  alignas(kLine) Bell bell;
  /// A bit for each core that some rank may run on.
  alignas(kLine) std::array<std::atomic<std::uint64_t>, CPU_SETSIZE / 64> cores;
  std::array<Tree::Node, Tree::nodes_for(kMaxRanks)> tree;
};

/// The Commons and all headers, then for each rank its two buffers and its mailboxes.
struct Layout {
  explicit Layout(int size)
      : ranks(size),
        front(whole_pages(sizeof(Commons) + 2 * sizeof(Lockstep::Header) * size)),
        per_rank(whole_pages(2 * Lockstep::kBufferBytes + Mailboxes::bytes_per_rank(size))) {}

  static std::size_t whole_pages(std::size_t bytes) { return (bytes + 4095) / 4096 * 4096; }
  std::size_t start_of(int rank) const { return front + rank * per_rank; }

  int ranks;
  std::size_t front;
  std::size_t per_rank;
};

class Shm final : public Backend {
 public:
  Shm(const Setup& setup, bool crowded)
      : layout_(setup.size),
        segment_(setup, layout_.start_of(setup.size)),
        commons_(*reinterpret_cast<Commons*>(segment_.data())),
        crowded_(settle_in(setup) < setup.size || crowded),
        steps_(setup.rank, setup.size, setup.monitor,
               reinterpret_cast<Lockstep::Header*>(&commons_ + 1), commons_.tree.data(),
               per_rank(0), commons_.bell, crowded_),
        reducer_(steps_),
        mailboxes_(setup.rank, setup.size, per_rank(2 * Lockstep::kBufferBytes)) {}

  std::string name() const override { return "shm"; }
  Mail& mail() override { return mailboxes_; }
  bool crowded() const override { return crowded_; }
  Stopwatch* stopwatch() override { return &steps_.stopwatch(); }

  void wake() override {
    commons_.bell.ring();
    mailboxes_.bell().ring();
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
        return deal(steps_, call);
      default:
        return share(steps_, call);
    }
  }

 private:
  Area per_rank(std::size_t offset) const {
    return {segment_.data() + layout_.front + offset, layout_.per_rank, layout_.ranks};
  }

  /// Reserves this rank's memory and waits for the others. Returns how many cores they all have.
  int settle_in(const Setup& setup) {
    segment_.reserve(0, layout_.front);
    segment_.reserve(layout_.start_of(setup.rank), layout_.per_rank);
    cpu_set_t mine;
    const bool known = sched_getaffinity(0, sizeof mine, &mine) == 0;
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (!known || CPU_ISSET(core, &mine)) commons_.cores[core / 64] |= 1ULL << core % 64;
    }
    setup.meet("shm reserved", {});
    int cores = 0;
    for (const auto& word : commons_.cores) cores += std::popcount(word.load());
    return cores;
  }

  Layout layout_;
  Segment segment_;
  Commons& commons_;
  bool crowded_;
  Lockstep steps_;
  Reducer reducer_;
  Mailboxes mailboxes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, bool crowded) {
  if (setup.size > kMaxRanks) {
    throw RendezvousError(
        fmt::format("the group has {} ranks on one host; the limit is {}", setup.size, kMaxRanks));
  }
  return std::make_unique<Shm>(setup, crowded);
}

}  // namespace rankwise::backends::shm
