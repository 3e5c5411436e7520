#pragma once

#include "coordinator/admission.h"
#include "coordinator/quorum.h"

namespace rankwise::coordinator {

/// The newcomers that wait for a job to grow. The job's ranks are told whether there are any, so
/// that grow() need not ask.
class WaitingList {
 public:
  /// `settings` is the request of one of the job's ranks.
  WaitingList(MemberTable& members, Quorum& quorum, JoinRequest settings)
      : members_(members), quorum_(quorum), settings_(std::move(settings)) {}

  /// Throws RendezvousError if the newcomer does not fit the job.
  void add(Joiner newcomer);
  bool holds(const net::Peer& peer) const;
  void cancel(const net::Peer& peer, std::uint32_t id);
  void forget(const net::Peer& peer);
  void reject_all(const Failure& failure);

  /// Makes ranks of all who wait, and appends them to `ranks`. That is the view which they are
  /// sent, with that epoch.
  void admit(const std::string& group, std::uint32_t epoch, std::vector<int>& ranks);

 private:
  void announce() const;

  MemberTable& members_;
  Quorum& quorum_;
  JoinRequest settings_;
  std::vector<Joiner> waiting_;
};

}  // namespace rankwise::coordinator
