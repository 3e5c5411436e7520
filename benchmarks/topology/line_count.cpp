// Counts the cache lines that pass between caches in the shared-memory collectives, on a model of
// a machine with 2 packages of 8 caches of 8 cores.

#include <fmt/format.h>

#include <numeric>

#include "backends/shm/buffered_collectives.h"
#include "coherence.h"

namespace {

using namespace rankwise;            // NOLINT(google-build-using-namespace)
using namespace rankwise::backends;  // NOLINT(google-build-using-namespace)
using shm::StepBarrier;

constexpr int kCaches = 16;

class NoMonitor final : public Monitor {
  void stalled(Stall& /*stall*/, const Signature& /*call*/,
               const std::function<std::vector<PendingRank>()>& /*absent*/) override {}
  void compare(std::span<const Signature> /*calls*/) override {}
  void entered(const Signature& /*call*/) override {}
  bool gone(int /*rank*/) const override { return false; }
  void connection_failed(int /*rank*/, Failure::Kind /*kind*/, std::string_view /*verb*/,
                         std::string_view /*details*/) override {}
};

/// Returns the crossings of one call: of all ranks together, and of the rank that has most. Pinned
/// ranks lie as `rankwise run --bind` puts them, and the others go round the caches.
std::string count(OpKind kind, std::size_t bytes, int size, bool pinned) {
  std::vector<int> caches(size);
  std::vector<detail::Locality> localities(size);
  for (int rank = 0; rank < size; ++rank) {
    caches[rank] = pinned ? rank * kCaches / size : rank % kCaches;
    const int package = caches[rank] / (kCaches / 2);
    if (pinned) localities[rank] = {{package, package, caches[rank], rank}};
  }

  struct alignas(shm::kLine) Line {
    std::array<std::byte, shm::kLine> bytes;
  };
  const std::size_t nodes = 2 * sizeof(StepBarrier::Header) * size;
  const std::size_t buffers =
      nodes + sizeof(shm::CombiningTree::Node) * shm::CombiningTree::nodes_for(size);
  std::vector<Line> lines((buffers + 2 * StepBarrier::kBufferBytes * size) / sizeof(Line));
  std::byte* const base = lines.front().bytes.data();
  EventCount event_count;
  const StepBarrier::Memory memory{reinterpret_cast<StepBarrier::Header*>(base),
                                   reinterpret_cast<shm::CombiningTree::Node*>(base + nodes),
                                   {base + buffers, 2 * StepBarrier::kBufferBytes, size},
                                   event_count};
  coherence::watch(std::as_bytes(std::span(lines)));

  constexpr std::uint32_t kWarmup = 4;
  constexpr std::uint32_t kCalls = 16;
  NoMonitor monitor;
  std::vector<std::byte> data(bytes * size);
  std::vector<std::vector<std::size_t>> crossings(kWarmup + kCalls, std::vector<std::size_t>(size));
  coherence::run(caches, [&](int rank) {
    StepBarrier steps(rank, localities, memory, monitor, WaitMode::Yield);
    for (std::uint32_t call = 0; call < kWarmup + kCalls; ++call) {
      const Signature signature{.count = bytes, .dtype = {}, .sequence = call};
      const std::size_t before = coherence::crossings();
      shm::run_buffered(steps, {kind, signature, 0, bytes, data.data(), data.data()});
      crossings[call][rank] = coherence::crossings() - before;
    }
  });
  std::size_t all = 0;
  std::size_t most = 0;
  for (const auto& call : std::span(crossings).subspan(kWarmup)) {
    all += std::reduce(call.begin(), call.end());
    most += std::ranges::max(call);
  }
  return fmt::format("{} / {}", (all + kCalls / 2) / kCalls, (most + kCalls / 2) / kCalls);
}

}  // namespace

int main() {
  using enum OpKind;
  constexpr std::string_view kRow = "{:24}{:>16}{:>16}{:>16}{:>16}\n";
  fmt::print("Lines that pass between caches in a call: for all ranks / for the busiest one\n");
  fmt::print(kRow, "", "8 ranks", "32", "128", "128, unpinned");
  for (const auto& [kind, bytes] :
       std::initializer_list<std::pair<OpKind, std::size_t>>{{Barrier, 0},
                                                             {AllReduce, 8},
                                                             {AllReduce, 128},
                                                             {AllReduce, 4096},
                                                             {AllReduce, 1 << 20},
                                                             {Broadcast, 8},
                                                             {Broadcast, 1 << 20},
                                                             {AllGather, 8}}) {
    fmt::print(kRow, fmt::format("{}, {} B", to_string(kind), bytes), count(kind, bytes, 8, true),
               count(kind, bytes, 32, true), count(kind, bytes, 128, true),
               count(kind, bytes, 128, false));
  }
}
