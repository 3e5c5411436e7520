#pragma once

#include "coordinator/round.h"

namespace rankwise::coordinator {

struct Joiner {
  net::Peer* peer;
  std::uint32_t id;
  JoinRequest request;

  std::string describe() const { return describe_rank(request.rank, peer->process()); }
};

/// Checks the ranks that ask to form a job, and holds them in a round until all have come. A
/// conflict or a loss fails the attempt for all of them at once.
class Admission {
 public:
  using Joiners = std::map<int, Joiner>;  ///< By rank.

  /// `start_job` gets the ranks once they are complete, and returns their reply.
  Admission(net::Loop& loop, std::function<JobInfo(const Joiners&)> start_job)
      : loop_(loop), start_job_(std::move(start_job)) {}

  void add(Joiner joiner);
  /// Rejects a joiner that claims the rank of another process. That also fails the attempt for
  /// those who wait and those who are still on their way, including the rightful owner.
  void refuse_duplicate(const Joiner& joiner, const Failure& conflict);
  /// From now on, jobs of that size are refused, with the first reported exit as the cause.
  void report_exit(const ExitReport& exit);
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer, const net::CloseInfo& close_info);

  /// It has no members if nobody waits.
  JobSnapshot snapshot() const;
  /// Returns one of the waiting ranks, preferring one with a job id, or null if nobody waits.
  const Joiner* representative() const;
  bool holds(net::Peer& peer) const { return ranks_.contains(&peer); }
  /// Whether ranks may still arrive that should learn why the attempt failed.
  bool expects_latecomers() const { return failed_ && !failed_->until.passed(); }

 private:
  struct FailedAttempt {
    Failure cause;
    int world_size;  ///< The largest that was claimed, since that may be the true one.
    std::set<int> told;
    Deadline until;
  };

  std::optional<Failure> find_conflict(const Joiner& joiner) const;
  /// Rejects the waiting ranks, and for a while also those that come later and are not in `told`.
  void fail_attempt(int world_size, std::set<int> told, const Failure& cause);
  void reject_all(const Failure& failure);
  void clear();

  net::Loop& loop_;
  std::function<JobInfo(const Joiners&)> start_job_;
  std::optional<Round> round_;
  Joiners joiners_;
  std::map<net::Peer*, int> ranks_;
  std::optional<FailedAttempt> failed_;
  std::optional<ExitReport> exit_;
  int representative_ = 0;
};

/// The error for two processes that claim one rank.
Failure double_claim(int rank, const Process& first, const Process& second);

/// The error for two ranks that differ in a setting. It blames the higher rank.
Failure disagreement(std::string_view setting, int rank, const Process& process,
                     std::string_view value, int other_rank, const Process& other_process,
                     std::string_view other_value);

}  // namespace rankwise::coordinator
