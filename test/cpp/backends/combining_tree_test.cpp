#include "backends/shm/combining_tree.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "topologies.h"

namespace rankwise::test {
namespace {

using backends::shm::CombiningTree;
using backends::shm::Slots;

struct Trees {
  explicit Trees(const std::vector<Locality>& localities)
      : nodes(CombiningTree::nodes_for(static_cast<int>(localities.size()))) {
    for (int rank = 0; rank < std::ssize(localities); ++rank) {
      of_rank.emplace_back(rank, localities, nodes.data());
    }
  }

  std::vector<CombiningTree::Node> nodes;
  std::vector<CombiningTree> of_rank;
};

void check_steps(const std::vector<Locality>& localities, int most_levels) {
  const int size = static_cast<int>(localities.size());
  std::mt19937 random(size);
  Trees trees(localities);
  const CombiningTree& watcher = trees.of_rank.front();
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> values(size);
  const Slots slots{reinterpret_cast<std::byte*>(values.data()), sizeof(int), size};

  for (std::uint64_t step = 1; step <= 30; ++step) {
    SCOPED_TRACE(testing::Message() << size << " ranks, step " << step);
    std::ranges::shuffle(order, random);
    const int odd = step % 3 == 0 ? -1 : step == 1 ? size - 1 : static_cast<int>(random() % size);
    std::vector<bool> arrived(size);
    for (const int rank : order) {
      arrived[rank] = true;
      values[rank] = static_cast<int>(random() / 2);
      int reads = 0;
      const auto differs = [&](int other) {
        EXPECT_TRUE(arrived[other]);
        ++reads;
        return (rank == odd) != (other == odd);
      };
      ASSERT_EQ(trees.of_rank[rank].arrive(step, differs, slots, sizeof(int)),
                rank == order.back());
      ASSERT_LE(reads, CombiningTree::kFanIn * most_levels);
    }
    ASSERT_EQ(watcher.agreed(step), odd < 0);
    for (int rank = 0; rank < size; ++rank) {
      ASSERT_EQ(std::memcmp(watcher.value(rank, step, sizeof(int)), &values[rank], sizeof(int)), 0);
    }
  }
}

TEST(CombiningTree, TheLastRankHasAllValuesAndAnyOddRankIsFound) {
  for (const int size : {2, 8, 9, 17, 63, 64, 65, 513}) {
    check_steps(std::vector<Locality>(size), size <= 8 ? 1 : size <= 64 ? 2 : 4);
  }
  for (const int size : {17, 32, 100, 128}) check_steps(spread(size), 3);
  for (const int size : {19, 40, 192}) check_steps(scattered(size), 5);
}

TEST(CombiningTree, OneRankOfACacheLooksOutsideIt) {
  for (const auto& localities : {spread(32), spread(128), scattered(100)}) {
    Trees trees(localities);
    const auto cache = [&](int rank) {
      Locality locality = localities[rank];
      locality.domains[Locality::Core] = -1;
      return locality;
    };
    std::set<int> outside;
    std::set<Locality> their_caches;
    for (int rank = 0; rank < std::ssize(localities); ++rank) {
      const auto differs = [&](int other) {
        if (cache(other) != cache(rank) && outside.insert(rank).second) {
          EXPECT_TRUE(their_caches.insert(cache(rank)).second);
        }
        return false;
      };
      trees.of_rank[rank].arrive(1, differs, {}, 0);
    }
    EXPECT_FALSE(outside.empty());
  }
}

}  // namespace
}  // namespace rankwise::test
