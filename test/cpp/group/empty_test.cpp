#include <numeric>

#include "ranks.h"

namespace rankwise::test {
namespace {

class Empty : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Empty, kBackends);

TEST_P(Empty, AnArrayAndItsPartsAreBuffersThatOutliveTheGroup) {
  constexpr std::size_t kPart = 50'001;
  std::array<SharedArray<float>, 3> kept;
  on_ranks(3, GetParam(), [&](const Group& group) {
    const SharedArray<float> x = group.empty<float>(3 * kPart);
    const std::span<float> mine = x.subspan(group.rank() * kPart, kPart);
    std::iota(mine.begin(), mine.end(), static_cast<float>(group.rank() * kPart));
    group.all_gather(mine, x);
    group.all_reduce(x);
    const Work sending = group.isend(x, (group.rank() + 1) % 3);
    kept[group.rank()] = group.empty<float>(x.size());
    group.recv(kept[group.rank()]);
    sending.wait();
  });
  for (const SharedArray<float>& x : kept) {
    ASSERT_EQ(x.size(), 3 * kPart);
    for (std::size_t i = 0; i < x.size(); ++i) ASSERT_EQ(x[i], static_cast<float>(3 * i));
  }
}

TEST_P(Empty, ASizeThatOverflowsIsRefused) {
  on_ranks(2, GetParam(), [](const Group& group) {
    EXPECT_THROW(group.empty<double>(SIZE_MAX / 4), std::invalid_argument);
    EXPECT_TRUE(group.empty<double>(0).empty());
  });
}

}  // namespace
}  // namespace rankwise::test
