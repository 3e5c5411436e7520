// The C++ face of every call. The Python conformance suite covers the dtypes and lengths.

#include <latch>
#include <span>

#include "ranks.h"

namespace rankwise::test {
namespace {

using Ints = std::vector<int>;

Ints counting(std::size_t count, int first, int step = 1) {
  Ints values(count);
  for (int& value : values) value = std::exchange(first, first + step);
  return values;
}

class Calls : public testing::TestWithParam<std::tuple<int, const char*>> {
 protected:
  static void on_all(const std::function<void(const Group&)>& body) {
    on_ranks(std::get<0>(GetParam()), std::get<1>(GetParam()), body);
  }
};
INSTANTIATE_TEST_SUITE_P(Groups, Calls, testing::Combine(testing::Values(1, 2, 3, 5), kBackends));

TEST_P(Calls, ScansAndUnevenCallsWithARoot) {
  on_all([](const Group& group) {
    const int rank = group.rank();
    for (const int count : {3, 150'001}) {
      Ints x = counting(count, 1);
      group.scan(x, ReduceOp::Sum, true);
      EXPECT_EQ(x, counting(count, rank, rank));
      const std::vector<Ints> parts = group.gather_v(counting(count * rank, rank));
      EXPECT_EQ(parts.size(), rank == 0 ? group.size() : 0);
      EXPECT_EQ(group.scatter_v(parts), counting(count * rank, rank));
    }
    EXPECT_EQ(group.split_by_host().rank(), group.local_rank());
  });
}

TEST_P(Calls, ExchangesProbesAndWaitsForAny) {
  on_all([](const Group& group) {
    const int after = (group.rank() + 1) % group.size();
    const int before = (group.rank() + group.size() - 1) % group.size();
    for (const int count : {3, 150'001}) {
      Ints x = counting(count, group.rank());
      EXPECT_EQ(group.sendrecv(x, after, x, before), before);
      EXPECT_EQ(group.sendrecv(x, std::nullopt, x, std::nullopt), -1);
      EXPECT_EQ(x, counting(count, before));

      Ints never(1);
      const std::vector works{group.irecv(never, before, 2), group.isend(x, before, 1)};
      EXPECT_EQ(group.probe(kAnySource, 1).count, count);
      EXPECT_FALSE(group.try_probe(kAnySource, 2));
      EXPECT_EQ(group.recv_v<int>(after, 1), counting(count, group.rank()));
      EXPECT_EQ(wait_any(works), 1);
      EXPECT_TRUE(works[0].cancel());
      group.barrier();  // A rank that left now would fail the receive that its neighbour has open.
    }
  });
}

TEST_P(Calls, Reductions) {
  on_all([](const Group& group) {
    const int size = group.size();
    const int last = size - 1;
    for (const int count : {0, 3, 1000, 150'001}) {
      const Ints mine = counting(count, group.rank());
      const Ints sum = counting(count, size * last / 2, size);
      Ints x = mine;
      group.all_reduce(std::span(x));
      EXPECT_EQ(x, sum);
      group.all_reduce(mine, x, ReduceOp::Max);
      EXPECT_EQ(x, counting(count, last));
      x = mine;
      group.reduce(x, last);
      EXPECT_EQ(x, group.rank() == last ? sum : mine);
      group.reduce_scatter(counting(count * size, group.rank()), x, ReduceOp::Min);
      EXPECT_EQ(x, counting(count, count * group.rank()));
    }
  });
}

TEST_P(Calls, Moves) {
  on_all([](const Group& group) {
    const int last = group.size() - 1;
    for (const int count : {0, 3, 1000, 70'001}) {
      const Ints mine = counting(count, count * group.rank());
      const Ints all = counting(count * group.size(), 0);
      Ints part = mine;
      group.broadcast(part, last);
      EXPECT_EQ(part, counting(count, count * last));
      Ints whole(all.size());
      group.all_gather(mine, whole);
      EXPECT_EQ(whole, all);
      whole.assign(group.rank() == last ? all.size() : 0, -1);
      group.gather(mine, whole, last);
      EXPECT_EQ(whole, group.rank() == last ? all : Ints{});
      group.scatter(whole, part, last);
      EXPECT_EQ(part, mine);

      whole = all;
      group.all_to_all(whole, whole);
      Ints expected;
      for (int rank = 0; rank <= last; ++rank) {
        expected.insert(expected.end(), mine.begin(), mine.end());
      }
      EXPECT_EQ(whole, expected);
    }
  });
}

TEST_P(Calls, UnevenPartsAndObjects) {
  on_all([](const Group& group) {
    const int me = group.rank();
    std::vector<Ints> triangle;
    std::vector<std::string> names;
    for (int rank = 0; rank < group.size(); ++rank) {
      triangle.push_back(counting(rank * 500, rank));
      names.emplace_back(rank * 3, static_cast<char>('a' + rank));
    }
    EXPECT_EQ(group.all_gather_v(triangle[me]), triangle);
    EXPECT_EQ(group.all_to_all_v(triangle), std::vector(group.size(), triangle[me]));
    EXPECT_EQ(group.broadcast_object(names[me], group.size() - 1), names.back());
    EXPECT_EQ(group.all_gather_object(names[me]), names);
    EXPECT_EQ(group.gather_object(names[me]), me == 0 ? names : std::vector<std::string>{});
    EXPECT_EQ(group.scatter_object(names), names[me]);
  });
}

TEST_P(Calls, MessagesGoRoundARingBesideAsyncCollectives) {
  on_all([](const Group& group) {
    const int next = (group.rank() + 1) % group.size();
    const int previous = (group.rank() + group.size() - 1) % group.size();
    for (const int count : {1, 1000, 200'000}) {
      Ints ones(count, 1);
      const Ints mine = counting(count, group.rank());
      Ints got(count);
      const Work sum = group.start(Op::all_reduce(ones));
      const auto works = group.batch_p2p(std::array{Op::recv(got), Op::send(mine, next)});
      group.barrier();
      sum.wait();
      EXPECT_EQ(ones, Ints(count, group.size()));
      EXPECT_EQ(works[0].wait(), previous);
      works[1].wait();
      EXPECT_EQ(got, counting(count, previous));
    }
    group.send_object("hello", next, 7);
    EXPECT_EQ(group.recv_object(previous, 7), "hello");
  });
}

TEST_P(Calls, SubgroupsWorkOnThreadsOfTheirOwn) {
  on_all([](const Group& group) {
    const std::array groups = {group, *group.split(0, -group.rank()),
                               *group.split(group.rank() % 2)};
    EXPECT_EQ(groups[1].rank(), group.size() - 1 - group.rank());
    EXPECT_EQ(group.new_group({0}).has_value(), group.rank() == 0);
    on_threads(groups.size(), [&](int index) {
      const int mine = group.rank();
      Ints members(groups[index].size());
      for (int round = 0; round < 50; ++round) groups[index].all_gather({&mine, 1}, members);
      EXPECT_EQ(members, groups[index].global_ranks());
    });
  });
}

TEST_P(Calls, ASubgroupNeedsOnlyItsMembers) {
  on_all([](const Group& group) {
    Ints evens;
    for (int rank = 0; rank < group.size(); rank += 2) evens.insert(evens.begin(), rank);
    for (int round = 0; round < 2 && group.rank() % 2 == 0; ++round) {
      const Group subgroup = group.subgroup(evens, kPatience + Seconds{1});
      EXPECT_EQ(subgroup.timeout(), kPatience + Seconds{1});
      const int mine = group.rank();
      Ints members(evens.size());
      subgroup.all_gather({&mine, 1}, members);
      EXPECT_EQ(members, evens);
    }
  });
}

TEST_P(Calls, ACallbackMayStartACallButNotWait) {
  on_all([](const Group& group) {
    std::latch ran(1);
    std::optional<Work> second;
    group.start(Op::barrier()).add_done_callback([&] {
      EXPECT_TRUE(fails<Error>([&] { group.barrier(); }, {"cannot wait"}));
      second = group.start(Op::barrier());
      ran.count_down();
    });
    ran.wait();
    EXPECT_EQ(second->wait(kPatience), -1);
  });
}

TEST(Arguments, BadOnesThatAllRanksRefuseLeaveTheGroupUsable) {
  on_ranks(2, "shm", [](const Group& group) {
    Ints three(3, 1);
    std::vector<float> floats(3);
    using Bad = std::invalid_argument;
    EXPECT_TRUE(fails<Bad>([&] { group.broadcast(three, 2); }, {"src is 2", "ranks 0 to 1"}));
    EXPECT_TRUE(fails<Bad>([&] { group.all_gather(three, three); }, {"the output needs 6"}));
    EXPECT_TRUE(fails<Bad>([&] { group.all_to_all(three, three); }, {"do not divide"}));
    EXPECT_TRUE(fails<Bad>([&] { group.broadcast({nullptr, 2, DType::Int32}); }, {"null"}));
    EXPECT_TRUE(fails<Bad>([&] { group.all_reduce({three.data(), SIZE_MAX}); }, {"memory"}));
    EXPECT_TRUE(fails<DTypeError>([&] { group.all_reduce(three, floats); }, {"int32"}));
    EXPECT_TRUE(fails<DTypeError>([&] { group.all_reduce(floats, ReduceOp::Bor); }, {"bor"}));
    group.all_reduce(three);
    EXPECT_EQ(three, Ints(3, 2));
  });
}

}  // namespace
}  // namespace rankwise::test
