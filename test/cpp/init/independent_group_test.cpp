#include "rankwise/detail/independent_group.h"

#include <algorithm>
#include <latch>

#include "ranks.h"

namespace rankwise::test {
namespace {

using Ints = std::vector<int>;

class IndependentGroups : public testing::TestWithParam<const char*> {
 protected:
  void TearDown() override { detail::finish_independent_groups(); }

  Group form(const detail::IndependentGroup& group, int rank, int size) const {
    const int global = group.global_ranks.empty() ? rank : group.global_ranks[rank];
    return group.form({.backend = GetParam(),
                       .rank = rank,
                       .world_size = size,
                       .store = std::make_shared<PrefixStore>(group.id, store_),
                       .timeout = kPatience,
                       .host_id = std::to_string(global % 2)});
  }

  Group part_of(const std::optional<Group>& world, int me, const std::string& id,
                const Ints& ranks) const {
    const auto place = std::ranges::find(ranks, me) - ranks.begin();
    return form({id, ranks, world, true}, static_cast<int>(place), static_cast<int>(ranks.size()));
  }

  static Ints gathered(const Group& group, int mine) {
    Ints all(group.size());
    group.all_gather({&mine, 1}, all);
    return all;
  }

 private:
  std::shared_ptr<Store> store_ =
      std::make_shared<TCPStore>("127.0.0.1", 0, TCPStoreOptions{.is_server = true});
};

TEST_P(IndependentGroups, KeepTheOrderAndTheNumbersOfTheirRanks) {
  const Ints ranks{7, 2, 5};
  on_threads(3, [&](int index) {
    const Group group = part_of(std::nullopt, ranks[index], "part", ranks);
    EXPECT_EQ(group.rank(), index);
    EXPECT_EQ(group.global_ranks(), ranks);
    EXPECT_EQ(gathered(group, ranks[index]), ranks);
    const auto error = thrown<MismatchError>([&] {
      Ints values(index == 2 ? 2 : 1);
      group.all_reduce(values);
    });
    EXPECT_EQ(error.ranks(), Ints{5});
  });
}

TEST_P(IndependentGroups, OutliveAWorldThatHasFailedAndClosed) {
  std::latch failed(3);
  on_threads(3, [&](int rank) {
    const Group world = form({}, rank, 3);
    const Group earlier = part_of(world, rank, "earlier", {2, 0, 1});
    if (rank == 0) world.abort();
    EXPECT_THROW(world.barrier(), AbortedError);
    failed.arrive_and_wait();
    if (rank != 0) {
      EXPECT_EQ(gathered(part_of(world, rank, "later", {1, 2}), rank), (Ints{1, 2}));
    }
    earlier.barrier();
    world.close();
    EXPECT_EQ(gathered(earlier, rank), (Ints{2, 0, 1}));
  });
}

TEST_P(IndependentGroups, RanksThatListOtherMembersAreTold) {
  on_threads(2, [&](int rank) {
    const Ints ranks = rank == 0 ? Ints{0, 1} : Ints{2, 1};
    EXPECT_TRUE(fails<RendezvousError>([&] { part_of(std::nullopt, rank, "part", ranks); },
                                       {"list of ranks", "[0, 1]", "[2, 1]"}));
  });
}

INSTANTIATE_TEST_SUITE_P(On, IndependentGroups, testing::Values("tcp", "shm+tcp"));

}  // namespace
}  // namespace rankwise::test
