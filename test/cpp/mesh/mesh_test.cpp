#include "ranks.h"

namespace rankwise::test {
namespace {

std::string parsed(std::string_view text, int ranks) { return MeshShape(text, ranks).describe(); }

TEST(MeshShape, TakesWhatPeopleType) {
  EXPECT_EQ(parsed("dp=4,pp=2", 8), "dp=4,pp=2");
  EXPECT_EQ(parsed(" DP = 4 ,, Pp=+2,\r\n", 8), "dp=4,pp=2");
  EXPECT_EQ(parsed("dp=-1,tp=2,pp=2", 12), "dp=3,tp=2,pp=2");
  EXPECT_EQ(parsed("2,-4", 8), "pp=2,dp=4");
  EXPECT_EQ(parsed("-4, +2", 8), "dp=4,pp=2");
  EXPECT_EQ(parsed("-4", 4), "dp=4,pp=1");
  EXPECT_EQ(parsed("3", 3), "pp=3,dp=1");
  EXPECT_EQ(parsed("2,-1", 2), "pp=2,dp=1");
}

TEST(MeshShape, WhatIsWrongIsNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {"dp=4,pp=2", "\"dp=4,pp=2\" needs 8 ranks, and there are 6"},
      {"2,-4", "\"pp=2,dp=4\" needs 8 ranks, and there are 6"},
      {"dp=-1,pp=4", "a multiple of 4 ranks, and there are 6"},
      {"a=2000000000,b=2000000000,c=2000000000", "there are 6"},
      {"dp=-1,pp=-1", "-1 twice"},
      {"dp=-6", "under 1"},
      {"dp=0", "\"dp=0\" where a size belongs"},
      {"dp=3 pp=2", "where a size belongs"},
      {"3x2", "where a size belongs"},
      {"-2147483648", "where a size belongs"},
      {"dp=3,DP=2", "names dp twice"},
      {"3,2", "gives pp twice"},
      {"dp=3,2", "name them all"},
      {"=6", "has the name \"\""},
      {"d p=6", "has the name \"d p\""},
      {"", "from 1 to 32 dimensions"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails<std::invalid_argument>([&] { parsed(each.first, 6); }, {each.second}));
  }
}

TEST(MeshShape, TheLastDimensionVariesFastest) {
  const MeshShape shape({{"a", 2}, {"b", 3}, {"c", 4}}, 24);
  EXPECT_EQ(shape.coords_of(1), (std::vector{0, 0, 1}));
  EXPECT_EQ(shape.coords_of(21), (std::vector{1, 2, 1}));
  for (int rank = 0; rank < 24; ++rank) EXPECT_EQ(shape.rank_at(shape.coords_of(rank)), rank);
  EXPECT_TRUE(fails<std::invalid_argument>([&] { shape.coords_of(24); }, {"no rank 24"}));
  EXPECT_TRUE(fails<std::invalid_argument>([&] { shape.rank_at({0, 3, 0}); }, {"(0, 3, 0)"}));
  EXPECT_TRUE(fails<std::invalid_argument>([&] { shape.rank_at({0, 0}); }, {"(0, 0)"}));
  EXPECT_TRUE(fails<std::invalid_argument>([&] { shape.index("d"); }, {"a=2,b=3,c=4", "\"d\""}));
}

class MeshOn : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, MeshOn, kBackends);

TEST_P(MeshOn, EachDimensionHasItsGroupAndNeighbours) {
  on_ranks(6, GetParam(), [](const Group& group) {
    const Mesh mesh("dp=2,pp=3", group);
    const int rank = group.rank();
    const int stage = rank % 3;
    EXPECT_EQ(mesh.coords(), (std::vector{rank / 3, stage}));
    EXPECT_EQ(mesh.coord("PP"), stage);
    EXPECT_EQ(mesh.size("dp"), 2);
    EXPECT_EQ(mesh.group("dp").global_ranks(), (std::vector{stage, stage + 3}));
    std::vector sum{rank};
    mesh.group("pp").all_reduce(sum);
    EXPECT_EQ(sum[0], rank < 3 ? 3 : 12);

    const auto line = mesh.neighbours("pp");
    EXPECT_EQ(line.previous, stage == 0 ? std::nullopt : std::optional(rank - 1));
    EXPECT_EQ(line.next, stage == 2 ? std::nullopt : std::optional(rank + 1));
    const auto ring = mesh.neighbours("pp", true);
    EXPECT_EQ(ring.previous, stage == 0 ? rank + 2 : rank - 1);
    EXPECT_EQ(ring.next, stage == 2 ? rank - 2 : rank + 1);
    mesh.close();
    EXPECT_TRUE(mesh.group("dp").closed());
  });
}

TEST(Mesh, ShapesThatDifferAreAMismatchOnEveryRank) {
  on_ranks(4, "shm", [](const Group& group) {
    const auto error = thrown<MismatchError>(
        [&] { Mesh(group.rank() == 0 ? "pp=2,dp=2" : "dp=2,pp=2", group).close(); });
    EXPECT_TRUE(says(error.what(), {"rank 0: pp=2,dp=2", "ranks 1-3: dp=2,pp=2"}));
    EXPECT_EQ(error.ranks(), std::vector{0});
    group.barrier();
  });
}

}  // namespace
}  // namespace rankwise::test
