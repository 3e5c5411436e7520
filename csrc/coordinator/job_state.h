#pragma once

#include <map>
#include <string>
#include <vector>

#include "net/server.h"
#include "coordinator/protocol.h"
#include "coordinator/round.h"
#include "coordinator/rank_queries.h"

namespace rankwise::coordinator {

/// The server's side of a group that has formed, with all that are split from it: it passes on
/// notices, announces deaths and holds meetings. It stores no keys, so a job leaves none behind.
class Job {
 public:
  Job(net::Loop& loop, std::uint64_t number, std::vector<net::Peer*> members, bool rank_0_hosts);

  std::uint64_t number() const { return number_; }
  int size() const { return static_cast<int>(members_.size()); }
  int present() const { return present_; }
  bool is_present(int rank) const { return rank < size() && members_[rank] != nullptr; }
  const Process& process(int rank) const { return processes_.at(rank); }

  void relay(int rank, Notice notification);
  void attend(int rank, std::uint32_t id, BarrierRequest attendance);
  void muster(int rank, std::uint32_t id, const MembershipRequest& muster);
  Rolls& rolls() { return rolls_; }
  JobSnapshot census() const;
  /// Takes the rank out of a meeting that it gave up on, so that it may come again. It is told the
  /// indexes of those who did not come while it waited, or else of those who gave up before it.
  void cancel(int rank, std::uint32_t id);
  void remove(int rank, const net::CloseInfo& close_info);

 private:
  struct Attendee {
    int rank;
    std::uint32_t id;
    std::string note;
    std::uint64_t since;  ///< The meeting's `withdrawals` when it came.
  };
  struct Meeting {
    int count = 0;
    std::map<int, Attendee> attendees;  ///< By index.
    std::uint64_t withdrawals = 0;
    std::map<int, std::uint64_t> withdrawn;  ///< By index, the number of its latest withdrawal.
  };

  void announce(Notice notification);
  void flush();

  std::uint64_t number_;
  bool rank_0_hosts_;
  bool host_lost_ = false;  ///< Whether the other ranks have given up on rank 0, and so on this.
  std::vector<net::Peer*> members_;  ///< Null once gone.
  std::vector<Process> processes_;
  std::vector<bool> lost_;
  int present_;
  std::map<std::string, Meeting> meetings_;
  Rolls rolls_;
  Musters musters_;
  /// Notices wait a moment and leave together. Otherwise n ranks finishing would cost n² messages.
  std::vector<Notice> outbox_;
  net::Timer flush_timer_;
};

}  // namespace rankwise::coordinator
