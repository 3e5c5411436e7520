// The default group is global, so here it is one rank, and a thread with a Group plays the other.

#include <atomic>

#include "ranks.h"

namespace rankwise::test {
namespace {

void beside(int rank, const std::function<void()>& own,
            const std::function<void(const Group&)>& other) {
  const JobStore job_store;
  on_threads(2, [&](int index) {
    if (index != rank) return other(Group(job_store.options(index, 2)));
    init_process_group(job_store.options(rank, 2));
    own();
    destroy_process_group();
  });
}

TEST(World, WithoutOneTheHelpersJustCall) {
  const Variable rank("RANK", nullptr);
  const Variable size("WORLD_SIZE", nullptr);
  EXPECT_FALSE(is_initialized());
  EXPECT_EQ(get_rank(), 0);
  EXPECT_EQ(get_world_size(), 1);
  EXPECT_EQ(synchronized([] { return 4; }), 4);
  EXPECT_EQ(main_first([] { return 5; }), 5);
  EXPECT_TRUE(fails<Error>([] { barrier(); }, {"init_process_group"}));
}

TEST(World, FreeFunctionsUseIt) {
  beside(
      1,
      [] {
        EXPECT_TRUE(is_distributed());
        EXPECT_EQ(get_rank(), 1);
        EXPECT_EQ(get_world_size(), 2);
        EXPECT_EQ(get_backend(), "shm");
        EXPECT_EQ(get_master_addr(), "127.0.0.1");
        EXPECT_EQ(broadcast_object(""), "from 0");
      },
      [](const Group& group) { group.broadcast_object("from 0"); });
  EXPECT_FALSE(is_initialized());
}

TEST(World, MainFirstHoldsTheOthersBack) {
  std::atomic<bool> main_ran = false;
  beside(
      1, [&] { EXPECT_TRUE(main_first([&] { return main_ran.load(); })); },
      [&](const Group& group) {
        std::this_thread::sleep_for(kMoment);
        main_ran = true;
        group.barrier();
      });
}

TEST(World, SynchronizedWaitsAndPassesAFailureOn) {
  std::atomic<bool> other_ran = false;
  beside(
      0,
      [&] {
        EXPECT_EQ(synchronized([] { return 4; }), 4);
        EXPECT_TRUE(other_ran);
        const auto broken = [] { throw std::out_of_range("no such shard"); };
        EXPECT_TRUE(fails<std::out_of_range>([&] { synchronized(broken); }, {"no such shard"}));
      },
      [&](const Group& group) {
        std::this_thread::sleep_for(kMoment);
        other_ran = true;
        const auto twice = [&] {
          group.barrier();
          group.barrier();
        };
        EXPECT_TRUE(fails<AbortedError>(twice, {"rank 0", "no such shard"}));
      });
}

}  // namespace
}  // namespace rankwise::test
