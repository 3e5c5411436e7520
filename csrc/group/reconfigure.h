// How ranks make a new group with other members, which is the same for shrink() and grow().
//
// They ask the coordinator for a view, which says who they are. Each rank subscribes to the events
// of a group of those, and they ask for the next view. They connect that group, and ask a third
// time. They start over whenever a view has lost a member or the coordinator has moved, so all
// return the same group, and none waits for a rank that has given up.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "group/gpu/gpu_origin.h"
#include "group/job_context.h"

namespace rankwise::group {

class GroupImpl;

class Reconfiguration {
 public:
  /// `name` is that of the rounds, `me` this rank's global number, and `last` the result of the
  /// last round, which this object keeps up to date. `check` may throw to end a wait.
  Reconfiguration(std::shared_ptr<JobContext> job, std::string name, int me,
                  coordinator::MembershipResult& last, std::function<void()> check);

  /// Asks for the first view. Those who have not asked within `timeout` are left out.
  void begin(Seconds timeout, coordinator::MembershipRequest::Newcomers newcomers,
             const std::function<void()>& check);

  /// Tries to make a group of the last view, and gives its members `timeout` for each step. Returns
  /// null if they must start over with a later view, or if they all have a set_up_error().
  std::shared_ptr<GroupImpl> try_to_form(const std::string& id, Seconds timeout);
  /// From now on, a newcomer that takes longer for a step is left out.
  void limit_newcomers(Seconds timeout) { newcomer_timeout_ = timeout; }
  const std::optional<Failure>& set_up_error() const { return set_up_error_; }

  /// Returns the start of the id of a group that follows that one. It is never long, however many
  /// groups have come before.
  static std::string stem_of(const std::string& id);

  /// Says what the new group's GPUs may be connected from.
  void descend_from(GpuAncestry ancestry) { gpu_ancestry_ = std::move(ancestry); }

 private:
  /// Returns whether the members and the coordinator are still the same.
  bool next_view(Seconds timeout, const std::optional<Failure>& error,
                 coordinator::MembershipRequest::Newcomers newcomers,
                 const std::function<void()>& check);
  bool establish(GroupImpl& successor, Seconds timeout);

  std::shared_ptr<JobContext> job_;
  coordinator::ClientPtr coordinator_;
  std::string name_;
  int me_;
  coordinator::MembershipResult& last_;
  std::function<void()> check_;
  Seconds newcomer_timeout_ = Seconds::max();
  std::optional<Failure> set_up_error_;
  GpuAncestry gpu_ancestry_;
};

/// Throws AbortedError if the group is closed. `verb` is what it then cannot do.
void require_open(const GroupImpl& group, std::string_view verb);

}  // namespace rankwise::group
