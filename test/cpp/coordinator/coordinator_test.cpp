// Forming a job, and what its ranks then hear from the store.

#include "coordinator/client.h"

#include <future>

#include "net/clients.h"
#include "store/key_request.h"
#include "store/server.h"

namespace rankwise::test {
namespace {

using net::FrameKind;
using store::JoinRequest;
using store::CoordinatorClient;
using store::Notice;
using Member = std::shared_ptr<CoordinatorClient>;
using Notes = std::map<int, std::string>;

JoinRequest card(int rank, int world_size, const char* host = "a") {
  return {"1.0", rank, world_size, "auto", host};
}

/// A rank in another process. It has entered the lobby once the constructor returns.
class Remote {
 public:
  Remote(int port, int pid, const JoinRequest& card) : socket_(RawSocket::to(port)) {
    socket_.shake_hands(other_process(pid));
    // The server answers in order, so a reply to the second request shows that it saw the first.
    socket_.send(framed(FrameKind::Request, encode(store::Topic::Join, card), 1) +
                 framed(FrameKind::Request, encode(store::Topic::Keys, store::KeyRequest{}), 2));
    for (net::Frame frame = next(); frame.id != 2; frame = next()) answer_ = std::move(frame);
  }

  /// Waits for the answer to its request to join.
  store::JobInfo job_info() {
    if (!answer_) answer_ = next();
    if (answer_->kind == FrameKind::Rejection) decode<Failure>(answer_->payload).raise();
    return decode<store::JobInfo>(answer_->payload);
  }

  void expect_refusal(int culprit, std::initializer_list<std::string_view> parts) {
    const auto error = thrown<RendezvousError>([this] { job_info(); });
    EXPECT_TRUE(says(error.what(), parts));
    EXPECT_EQ(error.ranks(), std::vector{culprit});
  }

 private:
  net::Frame next() const { return socket_.receive().value(); }

  RawSocket socket_;
  std::optional<net::Frame> answer_;
};

class Inbox : public CoordinatorClient::Listener {
 public:
  explicit Inbox(CoordinatorClient& member) : member_(member) { member_.subscribe(*this); }
  ~Inbox() override { member_.unsubscribe(*this); }

  void hear(const Notice& notice) override {
    const std::lock_guard lock(mutex_);
    notices_.push_back(notice);
    changed_.notify_all();
  }

  Notice next() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPatience, [this] { return taken_ < notices_.size(); });
    return notices_.at(taken_++);
  }

 private:
  CoordinatorClient& member_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Notice> notices_;
  std::size_t taken_ = 0;
};

class Jobs : public testing::Test {
 protected:
  void SetUp() override { serve(false); }

  void serve(bool rank_0_hosts) {
    server = std::make_unique<store::Server>(net::listen_on(loopback()), "", rank_0_hosts);
    port = server->port();
  }

  Member join(const JoinRequest& mine, Seconds timeout = kPatience) const {
    std::string why;
    Member member = CoordinatorClient::join(loopback(port), "", mine, Deadline(timeout), why);
    if (!member) throw std::runtime_error("cannot join: " + why);
    return member;
  }

  /// One rank for each of `hosts`. Rank 0 starts last.
  std::vector<Member> form(const std::vector<const char*>& hosts) const {
    const int size = static_cast<int>(hosts.size());
    std::vector<std::future<Member>> joining(size);
    for (int rank = size - 1; rank >= 0; --rank) {
      joining[rank] =
          std::async(std::launch::async, [&, rank] { return join(card(rank, size, hosts[rank])); });
    }
    std::vector<Member> members(size);
    for (int rank = 0; rank < size; ++rank) members[rank] = joining[rank].get();
    return members;
  }

  std::unique_ptr<store::Server> server;
  int port = 0;
};

TEST_F(Jobs, AllRanksGetTheSameRoster) {
  const auto members = form({"x", "x", "y", "x"});
  const store::JobInfo& job_info = members[0]->job_info();
  EXPECT_EQ(encode(job_info.layout), encode(std::vector<store::HostRun>{{0, 2}, {1, 1}, {0, 1}}));
  EXPECT_EQ(job_info.store_process, Process::self());
  for (const Member& member : members) EXPECT_EQ(encode(member->job_info()), encode(job_info));
}

TEST_F(Jobs, OneStoreServesSeveralWithDifferentSecrets) {
  const auto lasting = form({"a", "a"});
  for (int cycle = 0; cycle < 3; ++cycle) {
    EXPECT_NE(form({"a", "a", "a"})[0]->job_info().secret, lasting[0]->job_info().secret);
  }
}

TEST_F(Jobs, MissingRanksAreListedToAllWhoWait) {
  Remote patient(port, 11, card(1, 6));
  const auto error = thrown<RendezvousError>([&] { join(card(2, 6), kMoment); });
  EXPECT_TRUE(says(error.what(), {"ranks 0, 3-5 of 6"}));
  EXPECT_EQ(error.ranks(), (std::vector{0, 3, 4, 5}));
  EXPECT_EQ(thrown<RendezvousError>([&] { patient.job_info(); }).ranks(), error.ranks());
}

TEST_F(Jobs, ADoubleClaimIsToldToAllIncludingLatecomers) {
  std::array ranks = {Remote(port, 10, card(0, 3)), Remote(port, 11, card(1, 3)),
                      Remote(port, 21, card(1, 3)), Remote(port, 12, card(2, 3))};
  for (Remote& rank : ranks) {
    rank.expect_refusal(1, {"claim rank 1", "node-b, pid 11", "node-b, pid 21"});
  }
  EXPECT_EQ(form({"a", "a", "a"}).size(), 3);
}

TEST_F(Jobs, DifferentSettingsAreNamedWithTheirRanks) {
  const std::map<std::string, JoinRequest> oddities = {{"version", {"2.0", 1, 2, "auto", "a"}},
                                                {"world size", card(1, 3)},
                                                {"backend", {"1.0", 1, 2, "shm", "a"}}};
  const std::map<std::string, std::array<std::string, 2>> values = {
      {"version", {"1.0", "2.0"}}, {"world size", {"2", "3"}}, {"backend", {"auto", "shm"}}};
  for (const auto& [setting, odd] : oddities) {
    std::array ranks = {Remote(port, 10, card(0, 2)), Remote(port, 11, odd)};
    for (Remote& rank : ranks) {
      rank.expect_refusal(1, {setting, "rank 0 (node-b, pid 10) has " + values.at(setting)[0],
                              "rank 1 (node-b, pid 11) has " + values.at(setting)[1]});
    }
  }
}

TEST_F(Jobs, LatecomersOfTheLargerWorldHearOfTheConflict) {
  std::array ranks = {Remote(port, 10, card(0, 4)), Remote(port, 11, card(1, 2)),
                      Remote(port, 13, card(3, 4)), Remote(port, 12, card(2, 4))};
  for (Remote& rank : ranks) rank.expect_refusal(1, {"world size"});
}

TEST_F(Jobs, RanksThatWereRefusedMayTryAgainAtOnce) {
  const Remote first(port, 10, card(0, 2));
  Remote(port, 11, card(1, 9)).expect_refusal(1, {"world size"});
  EXPECT_EQ(form({"a", "a"}).size(), 2);
}

TEST_F(Jobs, OnlyTheStoresHostMayBeRank0AndItHearsOfAnEarlierRival) {
  serve(true);
  Remote(port, 10, card(0, 2)).expect_refusal(0, {Process::self().describe(), "pid 10"});
  const auto error = thrown<RendezvousError>([this] { join(card(0, 2), kMoment); });
  EXPECT_TRUE(says(error.what(), {"claim rank 0", "pid 10"}));
}

TEST_F(Jobs, AnIntruderIsRefusedAndTheRunningJobUnharmed) {
  const auto members = form({"a", "a"});
  Remote(port, 21, card(1, 2)).expect_refusal(1, {"claim rank 1", "pid 21"});
  Remote(port, 22, card(2, 3)).expect_refusal(2, {"world size"});
  Inbox inbox(*members[0]);
  members[1]->publish({Notice::Left, "world", {}});
  EXPECT_EQ(inbox.next().kind, Notice::Left);
}

TEST_F(Jobs, ADeathInTheLobbyIsNamed) {
  Remote survivor(port, 10, card(0, 3));
  { const Remote victim(port, 12, card(2, 3)); }
  const auto error = thrown<PeerLostError>([&] { survivor.job_info(); });
  EXPECT_TRUE(says(error.what(), {"rank 2 (node-b, pid 12)"}));
  EXPECT_EQ(error.ranks(), std::vector{2});
}

TEST_F(Jobs, LatecomersHearOfADeathInTheLobby) {
  Remote first(port, 10, card(0, 4));
  { const Remote victim(port, 12, card(2, 4)); }
  EXPECT_THROW(first.job_info(), PeerLostError);
  for (const int rank : {3, 1}) {
    EXPECT_EQ(thrown<PeerLostError>([&] { join(card(rank, 4)); }).ranks(), std::vector{2});
  }
  EXPECT_EQ(form({"a", "a", "a", "a"}).size(), 4);
}

TEST_F(Jobs, ARankThatDiedInTheLobbyMayBeStartedAgain) {
  Remote first(port, 10, card(0, 3));
  { const Remote victim(port, 11, card(1, 3)); }
  EXPECT_THROW(first.job_info(), PeerLostError);
  std::array ranks = {Remote(port, 21, card(1, 3)), Remote(port, 12, card(2, 3)),
                      Remote(port, 20, card(0, 3))};
  for (Remote& rank : ranks) EXPECT_EQ(rank.job_info().store_process, Process::self());
}

TEST_F(Jobs, ADeathReachesListenersOldAndNew) {
  auto victim = std::make_unique<Remote>(port, 11, card(1, 2));
  const Member survivor = join(card(0, 2));
  Inbox early(*survivor);
  victim.reset();
  const Notice notice = early.next();
  EXPECT_EQ(notice.kind, Notice::Died);
  EXPECT_EQ(notice.ranks, std::vector{1});
  EXPECT_TRUE(fails<PeerLostError>([&] { notice.failure.value().raise(); },
                                   {"rank 1 (node-b, pid 11) was lost"}));
  EXPECT_EQ(encode(Inbox(*survivor).next()), encode(notice));
}

TEST_F(Jobs, NoticesReachAllInOrderAndAGoodbyeIsNoDeath) {
  auto members = form({"a", "a", "a"});
  Inbox first(*members[0]);
  Inbox second(*members[1]);
  members[2]->publish({Notice::Left, "world", {}});
  members[2].reset();
  const Notice left{Notice::Left, "world", {2}};
  for (Inbox* inbox : {&first, &second}) EXPECT_EQ(encode(inbox->next()), encode(left));

  const Notice failed{Notice::Failed, "half", {1}, Failure{Failure::Aborted, "stop", {1}}};
  members[1]->publish(failed);
  for (Inbox* inbox : {&first, &second}) EXPECT_EQ(encode(inbox->next()), encode(failed));
}

TEST_F(Jobs, AMeetingSharesTheNotesThatAreNotEmpty) {
  const auto members = form({"a", "a", "a"});
  const auto meet = [&](int rank, const store::BarrierRequest& attendance) {
    return members[rank]->meet(attendance, Deadline(kPatience), [] {});
  };
  for (const char* note : {"first", "second"}) {
    auto other = std::async(std::launch::async, [&] { return meet(2, {"pair", 0, 2, ""}); });
    EXPECT_EQ(meet(0, {"pair", 1, 2, note}), (Notes{{1, note}}));
    EXPECT_EQ(other.get(), (Notes{{1, note}}));
  }
  EXPECT_EQ(meet(1, {"alone", 0, 1, "note"}), (Notes{{0, "note"}}));
  EXPECT_EQ(meet(1, {"alone", 0, 1, ""}), Notes{});
  EXPECT_THROW(meet(1, {"crowd", 0, 4, ""}), Error);
}

TEST_F(Jobs, AMeetingEndsWithTheAbsentOrWithTheCheck) {
  const auto members = form({"a", "a", "a"});
  const auto late = [&] { members[1]->meet({"late", 1, 3, ""}, Deadline(kMoment), [] {}); };
  EXPECT_EQ(thrown<TimeoutError>(late).ranks(), (std::vector{0, 2}));
  const auto stop = [] { throw AbortedError("stop"); };
  EXPECT_THROW(members[0]->meet({"stopped", 0, 2, ""}, Deadline(kPatience), stop), AbortedError);
}

TEST_F(Jobs, ARankThatGaveUpOnAMeetingNoLongerCounts) {
  const auto members = form({"a", "a"});
  for (const int rank : {0, 1}) {
    const auto alone = [&] { members[rank]->meet({"m", rank, 2, ""}, Deadline(kMoment), {}); };
    EXPECT_EQ(thrown<TimeoutError>(alone).ranks(), std::vector{1 - rank});
  }
}

TEST_F(Jobs, RanksAreDescribedWhileTheStoreLasts) {
  const Remote other(port, 11, card(1, 2));
  const Member member = join(card(0, 2));
  const std::string self = "rank 0 (" + Process::self().describe() + ")";
  EXPECT_EQ(member->describe({1, 0}), (std::vector<std::string>{"rank 1 (node-b, pid 11)", self}));
  EXPECT_EQ(CoordinatorClient().describe({0}), std::vector{self});
  server.reset();
  EXPECT_EQ(member->describe({1}), std::vector<std::string>{"rank 1"});
  EXPECT_TRUE(fails<PeerLostError>(
      [&] {
        member->meet({"m", 0, 2, ""}, Deadline(kPatience), {});
      },
      {"store", "gone"}));
}

TEST_F(Jobs, TheStoreLingersForAJobButNotForTheLobby) {
  auto members = form({"a", "a"});
  auto lingering = std::async(std::launch::async, [&] { server->linger(2 * kPatience); });
  members.pop_back();
  const Remote next_job(port, 11, card(1, 2));
  ASSERT_EQ(lingering.wait_for(4 * kMoment), std::future_status::timeout);
  members.clear();
  EXPECT_EQ(lingering.wait_for(kPatience), std::future_status::ready);
}

}  // namespace
}  // namespace rankwise::test
