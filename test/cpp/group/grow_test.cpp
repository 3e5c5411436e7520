// Growing, and a coordinator that moves, as threads can stage them, so that the sanitizers see
// them.

#include <semaphore>

#include "ranks.h"

namespace rankwise::test {
namespace {

class Growing : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Growing, kBackends);

GroupOptions as_newcomer(GroupOptions options) {
  options.rank = options.world_size = std::nullopt;
  options.join = true;
  return options;
}

Group grown_to(Group group, int size) {
  while (group.size() < size) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    group = group.grow();
  }
  return group;
}

void expect_sums(const Group& group) {
  std::vector<int> ones(70'000, 1);
  group.all_reduce(ones);
  EXPECT_EQ(ones, std::vector(ones.size(), group.size()));
}

TEST_P(Growing, RanksNewcomersLast) {
  const JobStore job_store;
  on_threads(4, [&](int index) {
    const GroupOptions options = job_store.options(index, 2, GetParam());
    const Group group = grown_to(Group(index < 2 ? options : as_newcomer(options)), 4);
    EXPECT_EQ(group.global_ranks(), (std::vector{0, 1, 2, 3}));
    EXPECT_EQ(group.joined(), group.rank() >= 2);
    EXPECT_EQ(group.joined(), index >= 2);
    EXPECT_TRUE(group.grow() == group);
    expect_sums(group);
    group.close();
  });
}

TEST_P(Growing, GoesOnWhileTheCoordinatorIsHandedOnFromRankToRank) {
  constexpr int kProcesses = 6;
  std::optional<JobStore> job_store(std::in_place);
  std::vector<GroupOptions> options;
  options.reserve(kProcesses);
  for (int index = 0; index < kProcesses; ++index) {
    options.push_back(job_store->options(index, 2, GetParam()));
  }
  std::counting_semaphore<> vacancies(0);
  on_threads(kProcesses, [&](int index) {
    if (index >= 2) vacancies.acquire();
    Group group(index < 2 ? options[index] : as_newcomer(options[index]));
    if (index == 0) job_store.reset();
    // Each newcomer takes the place of the oldest rank, which is the coordinator's.
    for (;;) {
      if (group.size() == 2) {
        if (group.global_ranks().back() == kProcesses - 1) break;
        if (group.rank() == 0) vacancies.release();
        group = grown_to(group, 3);
      }
      expect_sums(group);
      if (group.rank() == 0) break;
      group = group.shrink();
    }
    group.close();
  });
}

}  // namespace
}  // namespace rankwise::test
