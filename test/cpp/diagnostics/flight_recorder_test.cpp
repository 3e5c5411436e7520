#include <array>
#include <atomic>

#include "ranks.h"

namespace rankwise::test {
namespace {

TEST(History, AReaderNeverSeesAMixOfTwoCalls) {
  const Group group({.rank = 0, .world_size = 1});
  std::atomic<bool> enough{false};
  const std::jthread writer([&] {
    std::array<int, 7> data{};
    for (std::size_t number = 1; !enough; ++number) {
      group.all_reduce({data.data(), number % data.size()});
    }
  });
  for (int full_reads = 0; full_reads < 20 && !HasFailure();) {
    const std::vector<CallRecord> calls = group.history();
    EXPECT_LE(calls.size(), 1024);
    for (const CallRecord& call : calls) {
      EXPECT_EQ(call.call, "all_reduce(int32[" + std::to_string(call.number % 7) + "], sum)");
    }
    full_reads += !calls.empty() && calls.back().number > 1024 ? 1 : 0;
  }
  enough = true;
}

TEST(History, InspectingSeesARankThatWaits) {
  const JobStore job_store;
  const int port = job_store.options(0, 2).master_port.value();
  on_threads(2, [&](int rank) {
    const Group group(job_store.options(rank, 2));
    group.barrier();
    for (bool seen = rank == 0; !seen;) {
      const JobStatus job = inspect("127.0.0.1", port, {.history = true}).at(0);
      EXPECT_EQ(job.at(1).groups.at(0).calls.size(), 1);
      const CallRecord& last = job.at(0).groups.at(0).calls.back();
      seen = last.number == 2;
      EXPECT_TRUE(!seen || says(to_trace(job), {"barrier()", "\"running\"", "rank 1 ("}));
    }
    group.barrier();
  });
}

TEST(History, InspectingMeetsGroupsThatComeAndGo) {
  const JobStore job_store;
  const int port = job_store.options(0, 2).master_port.value();
  std::atomic<int> running{2};
  on_threads(3, [&](int rank) {
    while (rank == 2 && running > 0) {
      for (const JobStatus& job : inspect("127.0.0.1", port)) EXPECT_EQ(job.size(), 2);
    }
    for (int cycle = 0; rank < 2 && cycle < 20; ++cycle) {
      Group(job_store.options(rank, 2)).split(0).value().shrink().barrier();
    }
    --running;
  });
}

}  // namespace
}  // namespace rankwise::test
