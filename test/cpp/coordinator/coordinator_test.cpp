// Forming a job, and what its ranks then get from the coordinator.

#include "coordinator/client.h"

#include <future>

#include "net/clients.h"
#include "store/key_request.h"
#include "store/server.h"

namespace rankwise::test {
namespace {

using coordinator::CoordinatorClient;
using coordinator::Event;
using coordinator::JoinRequest;
using net::FrameKind;
using Member = std::shared_ptr<CoordinatorClient>;
using Payloads = std::map<int, std::string>;

JoinRequest join_request(int rank, int world_size, const char* host = "a") {
  return {"1.0", rank, world_size, "auto", host};
}

/// A rank in another process. It has asked to join once the constructor returns.
class Remote {
 public:
  Remote(int port, int pid, const JoinRequest& join_request) : socket_(RawSocket::to(port)) {
    socket_.shake_hands(other_process(pid));
    // The server answers in order, so a reply to the second request shows that it saw the first.
    socket_.send(
        framed(FrameKind::Request, encode(coordinator::Topic::Join, join_request), 1) +
        framed(FrameKind::Request, encode(coordinator::Topic::Keys, store::KeyRequest{}), 2));
    for (net::Frame frame = next(); frame.id != 2; frame = next()) answer_ = std::move(frame);
  }

  /// Waits for the answer to its request to join.
  coordinator::JobInfo job_info() {
    if (!answer_) answer_ = next();
    if (answer_->kind == FrameKind::Rejection) decode<Failure>(answer_->payload).raise();
    return decode<coordinator::JobInfo>(answer_->payload);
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

class EventLog : public CoordinatorClient::Listener {
 public:
  explicit EventLog(CoordinatorClient& member) : member_(member) { member_.subscribe(*this); }
  ~EventLog() override { member_.unsubscribe(*this); }

  void on_event(const Event& event) override {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
    changed_.notify_all();
  }

  Event next() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPatience, [this] { return taken_ < events_.size(); });
    return events_.at(taken_++);
  }

 private:
  CoordinatorClient& member_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  std::size_t taken_ = 0;
};

class Jobs : public testing::Test {
 protected:
  void SetUp() override { serve(false); }

  void serve(bool rank_0_hosts) {
    server = std::make_unique<store::Server>(net::listen_on(loopback()), usual_key(), rank_0_hosts);
    port = server->port();
  }

  Member join(const JoinRequest& mine, Seconds timeout = kPatience) const {
    std::string why;
    Member member = CoordinatorClient::join(std::make_shared<net::Loop>(), loopback(port),
                                            usual_key(), mine, Deadline(timeout), why);
    if (!member) throw std::runtime_error("cannot join: " + why);
    return member;
  }

  /// One rank for each of `hosts`. Rank 0 starts last.
  std::vector<Member> form(const std::vector<const char*>& hosts) const {
    const int size = static_cast<int>(hosts.size());
    std::vector<std::future<Member>> joining(size);
    for (int rank = size - 1; rank >= 0; --rank) {
      joining[rank] = std::async(std::launch::async,
                                 [&, rank] { return join(join_request(rank, size, hosts[rank])); });
    }
    std::vector<Member> members(size);
    for (int rank = 0; rank < size; ++rank) members[rank] = joining[rank].get();
    return members;
  }

  std::unique_ptr<store::Server> server;
  int port = 0;
};

TEST_F(Jobs, AllRanksGetTheSameJobInfo) {
  const auto members = form({"x", "x", "y", "x"});
  const coordinator::JobInfo& job_info = members[0]->job_info();
  EXPECT_EQ(encode(job_info.view.hosts),
            encode(std::vector<coordinator::HostRun>{{0, 2}, {1, 1}, {0, 1}}));
  EXPECT_EQ(job_info.store_process, Process::self());
  for (const Member& member : members) EXPECT_EQ(encode(member->job_info()), encode(job_info));
}

TEST_F(Jobs, OneStoreServesSeveralWithDifferentSecrets) {
  const auto lasting = form({"a", "a"});
  for (int cycle = 0; cycle < 3; ++cycle) {
    EXPECT_NE(form({"a", "a", "a"})[0]->secret(), lasting[0]->secret());
  }
}

TEST_F(Jobs, MissingRanksAreListedToAllWhoWait) {
  Remote patient(port, 11, join_request(1, 6));
  const auto error = thrown<RendezvousError>([&] { join(join_request(2, 6), kMoment); });
  EXPECT_TRUE(says(error.what(), {"ranks 0, 3-5 of 6"}));
  EXPECT_EQ(error.ranks(), (std::vector{0, 3, 4, 5}));
  EXPECT_EQ(thrown<RendezvousError>([&] { patient.job_info(); }).ranks(), error.ranks());
}

TEST_F(Jobs, ADoubleClaimIsToldToAllIncludingLatecomers) {
  std::array ranks = {Remote(port, 10, join_request(0, 3)), Remote(port, 11, join_request(1, 3)),
                      Remote(port, 21, join_request(1, 3)), Remote(port, 12, join_request(2, 3))};
  for (Remote& rank : ranks) {
    rank.expect_refusal(1, {"claim rank 1", "node-b, pid 11", "node-b, pid 21"});
  }
  EXPECT_EQ(form({"a", "a", "a"}).size(), 3);
}

TEST_F(Jobs, DifferentSettingsAreNamedWithTheirRanks) {
  const std::map<std::string, JoinRequest> oddities = {{"version", {"2.0", 1, 2, "auto", "a"}},
                                                       {"world size", join_request(1, 3)},
                                                       {"backend", {"1.0", 1, 2, "shm", "a"}}};
  const std::map<std::string, std::array<std::string, 2>> values = {
      {"version", {"1.0", "2.0"}}, {"world size", {"2", "3"}}, {"backend", {"auto", "shm"}}};
  for (const auto& [setting, odd] : oddities) {
    std::array ranks = {Remote(port, 10, join_request(0, 2)), Remote(port, 11, odd)};
    for (Remote& rank : ranks) {
      rank.expect_refusal(1, {setting, "rank 0 (node-b, pid 10) has " + values.at(setting)[0],
                              "rank 1 (node-b, pid 11) has " + values.at(setting)[1]});
    }
  }
}

TEST_F(Jobs, LatecomersOfTheLargerWorldHearOfTheConflict) {
  std::array ranks = {Remote(port, 10, join_request(0, 4)), Remote(port, 11, join_request(1, 2)),
                      Remote(port, 13, join_request(3, 4)), Remote(port, 12, join_request(2, 4))};
  for (Remote& rank : ranks) rank.expect_refusal(1, {"world size"});
}

TEST_F(Jobs, RanksThatWereRefusedMayTryAgainAtOnce) {
  const Remote first(port, 10, join_request(0, 2));
  Remote(port, 11, join_request(1, 9)).expect_refusal(1, {"world size"});
  EXPECT_EQ(form({"a", "a"}).size(), 2);
}

TEST_F(Jobs, OnlyTheStoresHostMayBeRank0AndItHearsOfAnEarlierRival) {
  serve(true);
  Remote(port, 10, join_request(0, 2)).expect_refusal(0, {Process::self().describe(), "pid 10"});
  const auto error = thrown<RendezvousError>([this] { join(join_request(0, 2), kMoment); });
  EXPECT_TRUE(says(error.what(), {"claim rank 0", "pid 10"}));
}

TEST_F(Jobs, AStrayRankIsRefusedAndTheRunningJobUnharmed) {
  const auto members = form({"a", "a"});
  Remote(port, 21, join_request(1, 2)).expect_refusal(1, {"claim rank 1", "pid 21"});
  Remote(port, 22, join_request(2, 3)).expect_refusal(2, {"world size"});
  EventLog log(*members[0]);
  members[1]->publish({Event::Left, "world", {}});
  EXPECT_EQ(log.next().kind, Event::Left);
}

TEST_F(Jobs, ADeathWhileJoiningIsNamed) {
  Remote survivor(port, 10, join_request(0, 3));
  { const Remote victim(port, 12, join_request(2, 3)); }
  const auto error = thrown<PeerLostError>([&] { survivor.job_info(); });
  EXPECT_TRUE(says(error.what(), {"rank 2 (node-b, pid 12)"}));
  EXPECT_EQ(error.ranks(), std::vector{2});
}

TEST_F(Jobs, LatecomersHearOfADeathWhileJoining) {
  Remote first(port, 10, join_request(0, 4));
  { const Remote victim(port, 12, join_request(2, 4)); }
  EXPECT_THROW(first.job_info(), PeerLostError);
  for (const int rank : {3, 1}) {
    EXPECT_EQ(thrown<PeerLostError>([&] { join(join_request(rank, 4)); }).ranks(), std::vector{2});
  }
  EXPECT_EQ(form({"a", "a", "a", "a"}).size(), 4);
}

TEST_F(Jobs, ARankThatDiedWhileJoiningMayBeStartedAgain) {
  Remote first(port, 10, join_request(0, 3));
  { const Remote victim(port, 11, join_request(1, 3)); }
  EXPECT_THROW(first.job_info(), PeerLostError);
  std::array ranks = {Remote(port, 21, join_request(1, 3)), Remote(port, 12, join_request(2, 3)),
                      Remote(port, 20, join_request(0, 3))};
  for (Remote& rank : ranks) EXPECT_EQ(rank.job_info().store_process, Process::self());
}

TEST_F(Jobs, ADeathReachesListenersOldAndNew) {
  auto victim = std::make_unique<Remote>(port, 11, join_request(1, 2));
  const Member survivor = join(join_request(0, 2));
  EventLog early(*survivor);
  victim.reset();
  const Event event = early.next();
  EXPECT_EQ(event.kind, Event::RankLost);
  EXPECT_EQ(event.ranks, std::vector{1});
  EXPECT_TRUE(fails<PeerLostError>([&] { event.failure.value().raise(); },
                                   {"rank 1 (node-b, pid 11) was lost"}));
  EXPECT_EQ(encode(EventLog(*survivor).next()), encode(event));
}

TEST_F(Jobs, EventsReachAllInOrderAndAGoodbyeIsNoDeath) {
  auto members = form({"a", "a", "a"});
  EventLog first(*members[0]);
  EventLog second(*members[1]);
  members[2]->publish({Event::Left, "world", {}});
  members[2].reset();
  const Event left{Event::Left, "world", {2}};
  for (EventLog* log : {&first, &second}) EXPECT_EQ(encode(log->next()), encode(left));

  const Event failed{Event::Failed, "half", {1}, Failure{Failure::Aborted, "stop", {1}}};
  members[1]->publish(failed);
  for (EventLog* log : {&first, &second}) EXPECT_EQ(encode(log->next()), encode(failed));
}

TEST_F(Jobs, ABarrierSharesThePayloadsThatAreNotEmpty) {
  const auto members = form({"a", "a", "a"});
  const auto barrier = [&](int rank, const coordinator::BarrierRequest& request) {
    return members[rank]->barrier(request, Deadline(kPatience), [] {});
  };
  for (const char* payload : {"first", "second"}) {
    auto other = std::async(std::launch::async, [&] { return barrier(2, {"pair", 0, 2, ""}); });
    EXPECT_EQ(barrier(0, {"pair", 1, 2, payload}), (Payloads{{1, payload}}));
    EXPECT_EQ(other.get(), (Payloads{{1, payload}}));
  }
  EXPECT_EQ(barrier(1, {"alone", 0, 1, "note"}), (Payloads{{0, "note"}}));
  EXPECT_EQ(barrier(1, {"alone", 0, 1, ""}), Payloads{});
  EXPECT_THROW(barrier(1, {"crowd", 0, 4, ""}), Error);
}

TEST_F(Jobs, ABarrierEndsWithTheAbsentOrWithTheCheck) {
  const auto members = form({"a", "a", "a"});
  const auto late = [&] { members[1]->barrier({"late", 1, 3, ""}, Deadline(kMoment), [] {}); };
  EXPECT_EQ(thrown<TimeoutError>(late).ranks(), (std::vector{0, 2}));
  const auto stop = [] { throw AbortedError("stop"); };
  EXPECT_THROW(members[0]->barrier({"stopped", 0, 2, ""}, Deadline(kPatience), stop), AbortedError);
}

TEST_F(Jobs, ARankThatGaveUpOnABarrierNoLongerCounts) {
  const auto members = form({"a", "a"});
  for (const int rank : {0, 1}) {
    const auto alone = [&] { members[rank]->barrier({"m", rank, 2, ""}, Deadline(kMoment), {}); };
    EXPECT_EQ(thrown<TimeoutError>(alone).ranks(), std::vector{1 - rank});
  }
}

TEST_F(Jobs, EachViewHasTheNextNumberAndTheHostsOfThoseWhoAskedInTime) {
  auto members = form({"x", "y", "y", "z", "x"});
  members[1].reset();
  const auto ask = [&](int rank, const coordinator::View& last, Seconds timeout) {
    return members[rank]->next_view({"g", last.epoch, last.members, timeout}, [] {});
  };
  members[3]->opt_out("g", {{0, 4}});
  coordinator::View view{0, coordinator::RankRuns::of(std::vector{4, 3, 2, 1, 0}), {}};
  auto other = std::async(std::launch::async, [&] { return ask(4, view, kPatience); });
  auto third = std::async(std::launch::async, [&] { return ask(2, view, kPatience); });
  const auto first = ask(0, view, kPatience);
  EXPECT_EQ(encode(other.get()), encode(first));
  EXPECT_EQ(encode(third.get()), encode(first));
  EXPECT_EQ(first.view.epoch, 1);
  EXPECT_EQ(first.view.members.expand(5), (std::vector{4, 2, 0}));
  EXPECT_EQ(first.view.member_hosts(), (std::vector{0, 1, 0}));

  const auto second = ask(2, first.view, kMoment);
  EXPECT_EQ(encode(second.view), encode(coordinator::View{2, {{2, 2}}, {{1, 1}}}));
  EXPECT_EQ(second.late, (std::vector{0, 4}));
  EXPECT_TRUE(fails<PeerLostError>([&] { ask(0, first.view, kPatience); }, {"rank 0", "refused"}));
}

TEST_F(Jobs, RanksAreDescribedWhileTheStoreLasts) {
  const Remote other(port, 11, join_request(1, 2));
  const Member member = join(join_request(0, 2));
  const std::string self = "rank 0 (" + Process::self().describe() + ")";
  EXPECT_EQ(member->describe({1, 0}), (std::vector<std::string>{"rank 1 (node-b, pid 11)", self}));
  EXPECT_EQ(CoordinatorClient().describe({0}), std::vector{self});
  server.reset();
  EXPECT_EQ(member->describe({1}), std::vector<std::string>{"rank 1"});
  EXPECT_TRUE(fails<PeerLostError>(
      [&] {
        member->barrier({"m", 0, 2, ""}, Deadline(kPatience), {});
      },
      {"store", "gone"}));
}

TEST_F(Jobs, TheStoreLingersForAJobButNotForRanksThatAreJoining) {
  auto members = form({"a", "a"});
  auto lingering = std::async(std::launch::async, [&] { server->linger(2 * kPatience); });
  members.pop_back();
  const Remote next_job(port, 11, join_request(1, 2));
  ASSERT_EQ(lingering.wait_for(4 * kMoment), std::future_status::timeout);
  members.clear();
  EXPECT_EQ(lingering.wait_for(kPatience), std::future_status::ready);
}

}  // namespace
}  // namespace rankwise::test
