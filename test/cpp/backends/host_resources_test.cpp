#include "backends/shm/host_resources.h"

#include <gtest/gtest.h>

namespace rankwise::test {
namespace {

using backends::shm::choose_wait_mode;
using backends::shm::HostResources;

std::vector<HostResources> ranks_on(int ranks, int cpus, detail::CpuQuota quota = {}) {
  HostResources each{.quota = quota};
  for (int cpu = 0; cpu < cpus; ++cpu) CPU_SET(cpu, &each.affinity);
  return {static_cast<std::size_t>(ranks), each};
}

TEST(WaitMode, RanksSpinOnlyIfEachHasACoreWithinItsQuota) {
  EXPECT_EQ(choose_wait_mode(ranks_on(8, 8)), WaitMode::Spin);
  EXPECT_EQ(choose_wait_mode(ranks_on(9, 8)), WaitMode::Yield);
  EXPECT_EQ(choose_wait_mode(ranks_on(2, 96, {7, 2})), WaitMode::Spin);
  EXPECT_EQ(choose_wait_mode(ranks_on(3, 96, {7, 2.5})), WaitMode::Sleep);
  EXPECT_EQ(choose_wait_mode(ranks_on(8, 4, {7, 2})), WaitMode::Yield);
}

TEST(WaitMode, AQuotaIsSharedOnlyInsideItsControlGroup) {
  auto ranks = ranks_on(4, 96);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].quota = {rank, 1};
  EXPECT_EQ(choose_wait_mode(ranks), WaitMode::Spin);
  ranks[3].quota.cgroup = 0;
  EXPECT_EQ(choose_wait_mode(ranks), WaitMode::Sleep);
}

TEST(WaitMode, WhatOneRankKnowsFromALargerGroupHoldsForAll) {
  auto ranks = ranks_on(2, 96, {7, 2});
  ranks[1].known = WaitMode::Sleep;
  EXPECT_EQ(choose_wait_mode(ranks), WaitMode::Sleep);
}

}  // namespace
}  // namespace rankwise::test
