#include <map>
#include <mutex>

#include "ranks.h"

namespace rankwise::test {
namespace {

/// A store that a user could write, and that anyone can read.
class MapStore final : public RendezvousStore {
 public:
  std::string get(const std::string& key, std::optional<Seconds> /*timeout*/) override {
    const std::lock_guard lock(mutex_);
    return values_[key];
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    const std::lock_guard lock(mutex_);
    return values_[key] == expected ? values_[key] = desired : values_[key];
  }

  bool delete_key(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    return values_.erase(key) > 0;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

TEST(Rendezvous, AUsersStoreFormsOneGroupAfterAnother) {
  const auto store = std::make_shared<MapStore>();
  on_threads(3, [&](int rank) {
    for (int round = 0; round < 2; ++round) {
      const Group group({.rank = rank, .world_size = 3, .store = store, .timeout = kPatience});
      std::array sum{rank};
      group.all_reduce(sum);
      EXPECT_EQ(sum[0], 3);
    }
  });
}

TEST(Rendezvous, ReadingAStoreDoesNotReplaceTheToken) {
  const auto store = std::make_shared<MapStore>();
  on_threads(2, [&](int rank) {
    const GroupOptions options{.rank = rank,
                               .world_size = 2,
                               .store = store,
                               .timeout = Seconds{rank == 0 ? 3 : kPatience.count()},
                               .token = rank == 0 ? "right" : "wrong"};
    EXPECT_TRUE(fails<RendezvousError>([&] { Group{options}; }, {"different token or key"}));
  });
}

}  // namespace
}  // namespace rankwise::test
