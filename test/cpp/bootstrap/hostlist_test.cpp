#include "bootstrap/hostlist.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <random>

#include "support.h"

namespace rankwise::test {
namespace {

using bootstrap::expand_hostlist;

std::string expanded(std::string_view list) {
  return fmt::format("{}", fmt::join(expand_hostlist(list), " "));
}

TEST(Hostlist, RangesListsPaddingAndSeveralBrackets) {
  EXPECT_EQ(expanded("node-a"), "node-a");
  EXPECT_EQ(expanded("b,a"), "b a");
  EXPECT_EQ(expanded("n[8-10]"), "n8 n9 n10");
  EXPECT_EQ(expanded("n[008-010,7,0012]"), "n008 n009 n010 n7 n0012");
  EXPECT_EQ(expanded("n[098-100]"), "n098 n099 n100");
  EXPECT_EQ(expanded("r[1-2]n[01,03]-ib"), "r1n01-ib r1n03-ib r2n01-ib r2n03-ib");
  EXPECT_EQ(expanded("a-[1,3],login,b[2-2].x"), "a-1 a-3 login b2.x");
  EXPECT_EQ(expanded("[1-2][3-4]"), "13 14 23 24");
  EXPECT_EQ(expanded("n[4294967294-4294967295]"), "n4294967294 n4294967295");
  EXPECT_EQ(expanded(" a[ 1 - 2 , 4 ] , b,,c\r\n"), "a1 a2 a4 b c");
}

TEST(Hostlist, WhatIsMalformedSaysWhy) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "no node"},
      {" , ", "no node"},
      {"n[1-2", "has no ]"},
      {"n1]", "has no ["},
      {"n[]", "not a number"},
      {"n[3-1]", "\"3-1\""},
      {"n[1-]", "\"1-\""},
      {"n[a-c]", "\"a-c\""},
      {"n[1,[2]]", "\"[2\""},
      {"n[1-2-3]", "1-2-3"},
      {"n[0-1048576]", "over 1048576"},
      {"a[0-4000000000][0-4000000000][0-4000000000]", "over 1048576"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails<std::invalid_argument>([&] { expand_hostlist(each.first); }, {each.second}))
        << each.first;
  }
}

TEST(Hostlist, AnyTextGivesPlainNamesOrARefusal) {
  constexpr std::string_view kLetters = "[[]],,--0019n ";
  std::mt19937 random(6);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string list(random() % 9, ' ');
    for (char& letter : list) letter = kLetters[random() % kLetters.size()];
    try {
      const auto names = expand_hostlist(list);
      EXPECT_EQ(expand_hostlist(fmt::format("{}", fmt::join(names, ","))), names) << list;
      ++accepted;
    } catch (const std::invalid_argument& error) {
      EXPECT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace rankwise::test
