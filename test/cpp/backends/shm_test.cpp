// The ranks of a real group map their memory at different addresses, which hides their races from
// ThreadSanitizer. Here they share one allocation.

#include <cmath>
#include <random>

#include "backends/shm/buffered_collectives.h"
#include "ranks.h"
#include "topologies.h"

namespace rankwise::test {
namespace {

using backends::Collective;
using backends::Signature;
using backends::shm::CombiningTree;
using backends::shm::StepBarrier;
using enum OpKind;

class Patient final : public backends::Monitor {
  void stalled(backends::Stall&, const Signature&,
               const std::function<std::vector<backends::PendingRank>()>&) override {}
  void compare(std::span<const Signature>) override { throw Error("a mismatch"); }
  void entered(const Signature&) override {}
  bool gone(int) const override { return false; }
  void connection_failed(int, Failure::Kind, std::string_view, std::string_view) override {}
};

std::byte value(int sender, std::size_t at) { return static_cast<std::byte>(at % 251 + sender); }

/// What a receiver must have at that place of its output.
std::byte expected(const Collective& call, int rank, int size, std::size_t at) {
  const std::size_t from = (call.has_part_per_receiver() ? rank * call.bytes : 0) + at % call.bytes;
  if (call.one_sender()) return value(call.root, from);
  if (call.kind == AllGather || call.kind == Gather || call.kind == AllToAll) {
    return value(static_cast<int>(at / call.bytes), from);
  }
  unsigned sum = 0;
  for (int sender = 0; sender < size; ++sender) sum += static_cast<unsigned>(value(sender, from));
  return static_cast<std::byte>(sum);
}

void run_random_calls(StepBarrier& steps, std::uint32_t calls, std::size_t longest) {
  std::mt19937 random(11);
  const int size = steps.size();
  std::vector<std::byte> input(size * longest);
  std::vector<std::byte> output(input.size());
  for (std::size_t at = 0; at < input.size(); ++at) input[at] = value(steps.rank(), at);

  for (std::uint32_t number = 1; number <= calls; ++number) {
    const auto kind = static_cast<OpKind>(1 + random() % static_cast<int>(AllToAll));
    const std::size_t bytes = random() % (number % 16 == 0 ? longest : 1U << random() % 16);
    const Signature signature{.count = bytes, .dtype = DType::UInt8, .sequence = number};
    const int root = static_cast<int>(random() % size);
    const Collective call{kind, signature, root, bytes, input.data(), output.data()};
    run_buffered(steps, call);

    const bool collects = kind == AllGather || kind == Gather || kind == AllToAll;
    const std::size_t length = call.is_receiver(steps.rank()) ? bytes * (collects ? size : 1) : 0;
    std::size_t at = 0;
    while (at < length && output[at] == expected(call, steps.rank(), size, at)) ++at;
    EXPECT_EQ(at, length) << to_string(kind) << ", call " << number;
  }
}

struct Memory {
  explicit Memory(std::vector<Locality> places) : localities(std::move(places)) {}

  StepBarrier steps(int rank, CombiningTree::Node* tree) {
    const backends::shm::Slots slots{buffers.data(), 2 * StepBarrier::kBufferBytes, size};
    return {rank, localities, {headers.data(), tree, slots, event_count}, monitor, WaitMode::Yield};
  }

  std::vector<Locality> localities;
  int size = static_cast<int>(localities.size());
  std::vector<StepBarrier::Header> headers{2 * static_cast<std::size_t>(size)};
  std::vector<CombiningTree::Node> nodes{static_cast<std::size_t>(CombiningTree::nodes_for(size))};
  std::vector<std::byte> buffers{2 * StepBarrier::kBufferBytes * size};
  EventCount event_count;
  Patient monitor;
};

TEST(StepBarrier, PlacesChangeHandsSafelyInAnySequenceOfCalls) {
  using Unpinned = std::vector<Locality>;
  for (const auto& localities :
       {Unpinned(2), Unpinned(3), Unpinned(5), spread(4), Unpinned(19), scattered(23)}) {
    Memory memory(localities);
    const int size = memory.size;
    on_threads(size, [&](int rank) {
      StepBarrier steps = memory.steps(rank, memory.nodes.data());
      size < 19 ? run_random_calls(steps, 200, 600'000) : run_random_calls(steps, 48, 40'000);
    });
  }
}

TEST(StepBarrier, AStepEndsThoughARankNeverDoesItsPartInTheTree) {
  for (const bool agree : {true, false}) {
    Memory memory(spread(19));
    std::vector<CombiningTree::Node> elsewhere(memory.nodes.size());
    std::atomic<int> mismatches{0};
    on_threads(memory.size, [&](int rank) {
      StepBarrier steps = memory.steps(rank, (rank == 4 ? elsewhere : memory.nodes).data());
      try {
        steps.step({.count = agree || rank != 11 ? 1U : 2U, .dtype = {}});
      } catch (const Error&) {
        ++mismatches;
      }
    });
    EXPECT_EQ(mismatches, agree ? 0 : memory.size);
  }
}

TEST(StepBarrier, ASmallSumIsInRankOrderWhateverTheTreeAndThoughARankIsMissingFromIt) {
  constexpr int kRanks = 37;
  const auto term = [](int rank) { return std::pow(-1.7F, static_cast<float>(rank % 11)) / 3; };
  float expected = term(0);
  for (int rank = 1; rank < kRanks; ++rank) expected += term(rank);
  for (const int missing : {-1, 4}) {
    Memory memory(scattered(kRanks));
    std::vector<CombiningTree::Node> elsewhere(memory.nodes.size());
    on_threads(kRanks, [&](int rank) {
      StepBarrier steps = memory.steps(rank, (rank == missing ? elsewhere : memory.nodes).data());
      float x = term(rank);
      const Signature signature{.count = 1, .dtype = DType::Float32};
      run_buffered(steps, Collective::of(Op::all_reduce({&x, 1}), signature, kRanks));
      EXPECT_EQ(x, expected);
    });
  }
}

}  // namespace
}  // namespace rankwise::test
