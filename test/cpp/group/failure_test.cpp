// Failures that threads can stage, so that the sanitizers see them. The Python tests kill ranks.

#include <fmt/format.h>

#include <latch>
#include <random>

#include "ranks.h"

namespace rankwise::test {
namespace {

class Failures : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Failures, kBackends);

TEST_P(Failures, AMismatchTouchesNoOutputAndLasts) {
  on_ranks(3, GetParam(), [](const Group& group) {
    const std::vector<float> mine(group.rank() == 1 ? 100'001 : 100'000, 1.0F);
    std::vector<float> all(3 * mine.size(), 7.0F);
    const auto error = thrown<MismatchError>([&] { group.all_gather(mine, all); });
    EXPECT_EQ(error.ranks(), std::vector{1});
    EXPECT_EQ(all, std::vector(all.size(), 7.0F));
    EXPECT_TRUE(fails<MismatchError>([&] { group.barrier(); }, {"float32[100001]"}));
  });
}

TEST_P(Failures, AWaitThatTimesOutLeavesTheCallRunning) {
  std::latch timed_out(1);
  on_ranks(2, GetParam(), [&](const Group& group) {
    if (group.rank() == 1) timed_out.wait();
    int one = 1;
    const Work work = group.start(Op::all_reduce({&one, 1}));
    if (group.rank() == 0) {
      EXPECT_TRUE(fails<TimeoutError>([&] { work.wait(kMoment); }, {"still running"}));
      timed_out.count_down();
    }
    work.wait();
    EXPECT_EQ(one, 2);
  });
}

TEST_P(Failures, ACallsOwnTimeoutLimitsThatCallAlone) {
  int value = 0;
  for (Op op : {Op::barrier(), Op::recv({&value, 1}, 1)}) {
    std::latch timed_out(1);
    on_ranks(2, GetParam(), [&](const Group& group) {
      if (group.rank() == 1) return timed_out.wait();
      op.timeout = kMoment;
      const auto error = thrown<TimeoutError>([&] { group.run(op); });
      timed_out.count_down();
      EXPECT_TRUE(says(error.what(), {fmt::format("waited {:g} s", kMoment.count())}));
      EXPECT_EQ(error.ranks(), std::vector{1});
      EXPECT_EQ(group.timeout(), kPatience);
    });
  }
}

TEST_P(Failures, ACallsTimeoutDoesNotOutlastIt) {
  on_ranks(2, GetParam(), [](const Group& group) {
    Op op = Op::barrier();
    op.timeout = Seconds{-1};
    EXPECT_TRUE(fails<std::invalid_argument>([&] { group.run(op); }, {"the timeout is -1"}));
    const std::array<int, 1> one{1};
    std::array<int, 1> got{};
    if (group.rank() == 0) {
      group.send(one, 1);  // It connects the two ranks.
      Op send = Op::send(one, 1);
      send.timeout = kMoment;
      group.run(send);
    } else {
      group.recv(got, 0);
      group.recv(got, 0);
      std::this_thread::sleep_for(2 * kMoment);
    }
    EXPECT_NO_THROW(group.barrier());
  });
}

TEST_P(Failures, ARankThatLeftIsNamed) {
  on_ranks(3, GetParam(), [](const Group& group) {
    group.barrier();
    if (group.rank() == 2) return;
    EXPECT_EQ(thrown<PeerLostError>([&] { group.barrier(); }).ranks(), std::vector{2});
  });
}

// Each buffer is freed as soon as its call has ended, so a late access is a sanitizer's error.
TEST_P(Failures, AnAbortAtAnyMomentReleasesEveryBuffer) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 20; ++trial) {
    const std::chrono::microseconds delay(random() % 5000);
    on_ranks(3, GetParam(), [&](const Group& group) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(delay);
        if (group.rank() == 1) group.abort("enough");
      });
      const auto busy = [&](int role) {
        for (;;) {
          std::vector<int> data(100'000);
          if (role == 0) group.start(Op::all_reduce(data)).wait();
          if (role == 1) group.isend(data, (group.rank() + 1) % 3).wait();
          if (role == 2) group.recv(data);
        }
      };
      on_threads(3, [&](int role) {
        EXPECT_EQ(thrown<AbortedError>([&] { busy(role); }).ranks(), std::vector{1});
      });
    });
  }
}

// A split may end well on one member of a new group, and fail on another.
TEST_P(Failures, AnAbortAtAnyMomentOfASplitReachesTheNewGroups) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 20; ++trial) {
    const std::chrono::microseconds delay(random() % 5000);
    on_ranks(4, GetParam(), [&](const Group& group) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(delay);
        if (group.rank() == 1) group.abort();
      });
      const auto split_forever = [&] {
        for (;;) group.split(group.rank() % 2).value().barrier();
      };
      EXPECT_EQ(thrown<AbortedError>(split_forever).ranks(), std::vector{1});
    });
  }
}

TEST_P(Failures, DroppingTheLastHandleEndsWorkInFlight) {
  const JobStore job_store;
  std::latch dropped(1);
  on_threads(2, [&](int rank) {
    std::optional<Group> group(job_store.options(rank, 2, GetParam()));
    if (rank == 1) return dropped.wait();
    int never = 0;
    const std::array works = {group->irecv({&never, 1}, 1), group->start(Op::barrier())};
    group.reset();
    dropped.count_down();
    for (const Work& work : works) EXPECT_TRUE(fails<AbortedError>([&] { work.wait(); }, {}));
  });
}

}  // namespace
}  // namespace rankwise::test
