// The schedules that only larger groups use, with threads as the ranks.

#include "ranks.h"

namespace rankwise::test {
namespace {

class Network : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Network, testing::Values(9, 14), testing::PrintToStringParamName());

TEST_P(Network, ReductionsGiveAllRanksTheSameBits) {
  on_ranks(GetParam(), "tcp", [](const Group& group) {
    const int size = group.size();
    const double mean = (size - 1) / 2.0;
    // Carried whole, folded on the way, sent to some owners, and sent to all.
    for (const std::size_t count : {size, 500 * size, 33'000 / size * size + size, 9000 * size}) {
      std::vector<double> x(count, group.rank() + 0.1);
      std::vector<double> share(count / size);
      group.reduce_scatter(x, share, ReduceOp::Avg);
      EXPECT_NEAR(share.back(), mean + 0.1, 1e-12);
      group.all_reduce(x, ReduceOp::Avg);
      EXPECT_NEAR(x[0], mean + 0.1, 1e-12);
      std::vector<double> first = x;
      group.broadcast(first, size - 2);
      EXPECT_EQ(first, std::vector(count, x[0]));
    }
  });
}

TEST_P(Network, BroadcastsReachAllByTreeAndByChain) {
  on_ranks(GetParam(), "tcp", [](const Group& group) {
    for (const int count : {1, 70'000, 600'001}) {
      for (const int root : {0, 3, group.size() - 1}) {
        std::vector<int> x(count, group.rank());
        group.broadcast(x, root);
        EXPECT_TRUE(x == std::vector(count, root));
      }
    }
  });
}

TEST_P(Network, AMismatchNamesTheMinorityEverywhere) {
  on_ranks(GetParam(), "tcp", [](const Group& group) {
    std::vector<int> x(group.rank() == 0 || group.rank() == 7 ? 1'000'000 : 3);
    EXPECT_EQ(thrown<MismatchError>([&] { group.all_reduce(x); }).ranks(), (std::vector{0, 7}));
  });
}

}  // namespace
}  // namespace rankwise::test
