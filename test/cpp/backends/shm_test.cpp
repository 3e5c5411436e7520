// The ranks of a real group map their memory at different addresses, which hides their races from
// ThreadSanitizer. Here they share one allocation.

#include <random>

#include "backends/shm/shm.h"
#include "ranks.h"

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
    run_collective(steps, call);

    const bool collects = kind == AllGather || kind == Gather || kind == AllToAll;
    const std::size_t length = call.is_receiver(steps.rank()) ? bytes * (collects ? size : 1) : 0;
    std::size_t at = 0;
    while (at < length && output[at] == expected(call, steps.rank(), size, at)) ++at;
    EXPECT_EQ(at, length) << to_string(kind) << ", call " << number;
  }
}

struct Memory {
  explicit Memory(int ranks) : size(ranks) {}

  StepBarrier steps(int rank, CombiningTree::Node* tree) {
    return {rank,           size, monitor,
            headers.data(), tree, {buffers.data(), 2 * StepBarrier::kBufferBytes, size},
            event_count,    true};
  }

  int size;
  std::vector<StepBarrier::Header> headers{2 * static_cast<std::size_t>(size)};
  std::vector<CombiningTree::Node> nodes{static_cast<std::size_t>(CombiningTree::nodes_for(size))};
  std::vector<std::byte> buffers{2 * StepBarrier::kBufferBytes * size};
  EventCount event_count;
  Patient monitor;
};

TEST(StepBarrier, PlacesChangeHandsSafelyInAnySequenceOfCalls) {
  for (const int size : {2, 3, 5, 19}) {
    Memory memory(size);
    on_threads(size, [&](int rank) {
      StepBarrier steps = memory.steps(rank, memory.nodes.data());
      size < 19 ? run_random_calls(steps, 200, 600'000) : run_random_calls(steps, 48, 40'000);
    });
  }
}

TEST(StepBarrier, AStepEndsThoughARankNeverDoesItsPartInTheTree) {
  for (const bool agree : {true, false}) {
    Memory memory(19);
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

}  // namespace
}  // namespace rankwise::test
