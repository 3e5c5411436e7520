#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "net/server.h"
#include "coordinator/protocol.h"

namespace rankwise::coordinator {

/// Decides who is left of a group, on the server. It alone knows who is alive, and it decides each
/// round once, so all who get a verdict get the same one. Whoever comes after that is refused.
class Musters {
 public:
  /// `members` has null for a rank that is gone.
  Musters(net::Loop& loop, const std::vector<net::Peer*>& members)
      : loop_(loop), members_(members) {}

  void attend(int rank, std::uint32_t id, const MembershipRequest& muster);
  /// The rank will attend no muster of that group, which was made with `size` ranks.
  void excuse(int rank, const std::string& group, int size);
  void remove(int rank);
  void refuse_all(const Failure& failure);

 private:
  struct Round {
    std::set<int> awaited;
    std::map<int, std::uint32_t> attendees;
    MembershipResult verdict;
    std::optional<Deadline> deadline;
    std::optional<net::Timer> timer;
  };

  /// Kept until all the group's ranks are excused.
  struct Standing {
    std::set<int> excused;
    std::uint32_t decided = 0;
    std::optional<Round> round;
  };

  void open(Standing& standing, const MembershipRequest& muster);
  void strike(Standing& standing, int rank);
  void decide(Standing& standing);

  net::Loop& loop_;
  const std::vector<net::Peer*>& members_;
  std::map<std::string, Standing> groups_;
};

}  // namespace rankwise::coordinator
