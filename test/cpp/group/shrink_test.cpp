// Shrinking as threads can stage it, so that the sanitizers see it. The Python tests kill ranks.

#include <latch>
#include <random>

#include "ranks.h"

namespace rankwise::test {
namespace {

class Shrinking : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Shrinking, kBackends);

void expect_works(const Group& group, const std::vector<int>& global_ranks) {
  EXPECT_EQ(group.global_ranks(), global_ranks);
  std::vector<int> ones(70'000, 1);
  group.all_reduce(ones);
  EXPECT_EQ(ones, std::vector(ones.size(), group.size()));
}

TEST_P(Shrinking, EndsTheCallsOfOtherThreads) {
  on_ranks(4, GetParam(), [](const Group& world) {
    world.barrier();
    if (world.rank() == 1) return;
    const std::jthread listener([&] {
      std::vector<int> never(100'000);
      EXPECT_TRUE(fails<Error>([&] { world.recv(never); }, {}));
    });
    const Group rest = world.shrink();
    world.close();
    expect_works(rest, {0, 2, 3});
    rest.close();
  });
}

TEST_P(Shrinking, LeavesOutARankThatClosesAtAnyMoment) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 12; ++trial) {
    const std::chrono::microseconds delay(random() % (8 << trial));
    on_ranks(3, GetParam(), [&](const Group& world) {
      const auto start = std::chrono::steady_clock::now();
      if (world.rank() == 1) {
        const std::jthread closer([&] {
          std::this_thread::sleep_for(delay);
          world.close();
        });
        try {
          world.shrink().close();
        } catch (const AbortedError& error) {
          EXPECT_EQ(error.ranks(), std::vector{1});
        }
        return;
      }
      Group rest = world.shrink();
      if (rest.size() == 3) rest = rest.shrink();
      EXPECT_LT(std::chrono::steady_clock::now() - start, kPatience) << "a wait timed out";
      expect_works(rest, {0, 2});
      rest.close();
    });
  }
}

TEST_P(Shrinking, RefusesALatecomer) {
  std::latch gone_on(1);
  on_ranks(2, GetParam(), [&](const Group& world) {
    if (world.rank() == 0) {
      gone_on.wait();
      EXPECT_TRUE(fails<PeerLostError>([&] { world.shrink(); }, {"gone on without it"}));
      return;
    }
    expect_works(world.shrink(kMoment), {1});
    gone_on.count_down();
  });
}

}  // namespace
}  // namespace rankwise::test
