#pragma once

#include "coordinator/death_probes.h"
#include "coordinator/member_table.h"

namespace rankwise::coordinator {

/// The coordinator's side of the rosters that roster.h describes. It keeps them in step with the
/// ranks that are present, and knows whether a majority still follows this coordinator.
///
/// If the ranks have no standbys, no other coordinator can arise, and it does nothing.
class Quorum {
 public:
  struct Events {
    std::function<void()> acknowledged;        ///< confirmed() may have become true.
    std::function<void(const Failure&)> lost;  ///< The ranks here are no quorum.
  };

  /// All the ranks in `members` have a vote. `rosters` has an empty list for a new job.
  Quorum(net::Loop& loop, const MemberTable& members, Rosters rosters, Events events);

  /// Tells the ranks the first roster of this coordinator.
  void start();

  std::uint32_t term() const { return term_; }
  const Rosters& rosters() const { return rosters_; }
  bool has_vote(int rank) const { return voters_.contains(rank); }
  int take_rank() { return rosters_.next_rank++; }
  /// Tells the ranks what has changed beside the roster, such as the store's address.
  void refresh() { send(false); }

  /// Gives a vote to those of `ranks` that have none. Returns whether there were any.
  bool enroll(const std::vector<int>& ranks);
  /// Call it after the rank has been removed from the table.
  void remove(int rank, const net::CloseInfo& close_info);
  void acknowledge(int rank, std::uint32_t number);

  /// Whether a quorum has acknowledged the last proposal.
  bool confirmed() const;
  /// Whether all the ranks have acknowledged it.
  bool installed() const { return !proposal_ && confirmed(); }
  /// Proposes the ranks that are present. That also shows whether they still follow.
  void propose(bool with_contacts = false);

  /// Proposes a last roster, after which the ranks send no notifications.
  void hand_over();
  bool hands_over() const { return hands_over_; }
  bool is_handing_over() const { return hands_over_ && (proposal_ || undecided_) && !stopped_; }
  /// After this it does nothing, and confirms nothing.
  void stop() { stopped_ = true; }

 private:
  void send(bool with_contacts) const;
  void on_probes_ended(const std::vector<int>& dead);
  void install_if_complete();

  const MemberTable& members_;
  Events events_;
  bool enabled_;
  std::uint32_t term_;
  std::uint32_t number_ = 0;
  Rosters rosters_;  ///< It lacks this coordinator's open proposal, which cannot be in force yet.
  std::optional<Roster> proposal_;
  std::set<int> voters_;
  std::set<int> acknowledged_;
  /// The voters are a quorum only if more ranks prove dead, or silent ones are heard from again.
  bool undecided_ = false;
  bool owes_contacts_ = false;
  bool hands_over_ = false;
  bool stopped_ = false;
  DeathProbes probes_;
  net::Timer later_;  ///< It makes a proposal.
};

}  // namespace rankwise::coordinator
