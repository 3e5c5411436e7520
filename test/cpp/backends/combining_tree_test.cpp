#include "backends/shm/combining_tree.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

namespace rankwise::test {
namespace {

using backends::shm::CombiningTree;

TEST(CombiningTree, TheLastRankEndsAStepAndAnyOddRankIsFound) {
  std::mt19937 random(5);
  for (const int size : {2, 8, 9, 17, 63, 64, 65, 512, 513, 1024}) {
    std::vector<CombiningTree::Node> nodes(CombiningTree::nodes_for(size));
    const CombiningTree watcher(0, size, nodes.data());
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    const int stages = size <= 8 ? 1 : size <= 64 ? 2 : size <= 512 ? 3 : 4;

    for (std::uint64_t step = 1; step <= 90; ++step) {
      SCOPED_TRACE(testing::Message() << size << " ranks, step " << step);
      std::ranges::shuffle(order, random);
      const int odd = step % 3 == 0 ? -1 : step == 1 ? size - 1 : static_cast<int>(random() % size);
      std::vector<bool> arrived(size);
      for (const int rank : order) {
        ASSERT_FALSE(watcher.ended(step));
        arrived[rank] = true;
        int reads = 0;
        const bool last = CombiningTree(rank, size, nodes.data()).arrive(step, [&](int other) {
          EXPECT_TRUE(arrived[other]);
          ++reads;
          return (rank == odd) != (other == odd);
        });
        ASSERT_EQ(last, rank == order.back());
        ASSERT_LE(reads, CombiningTree::kFanIn * stages);
      }
      ASSERT_TRUE(watcher.ended(step));
      ASSERT_EQ(watcher.agreed(step), odd < 0);
    }
  }
}

}  // namespace
}  // namespace rankwise::test
