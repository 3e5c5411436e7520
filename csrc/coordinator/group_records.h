#pragma once

#include <deque>
#include <mutex>

#include "coordinator/roster.h"

namespace rankwise::coordinator {

/// What this rank would tell a new coordinator about its groups. Any thread may use it.
class GroupRecords {
 public:
  void hold(const std::string& id);
  void note_formed(const std::string& id);
  void note_view(const std::string& id, MembershipResult result);
  /// The group's last view is kept a while longer, for a rank that has not received it.
  void release(const std::string& id);

  /// With `all_failed`, no group is still being made, so each counts as formed.
  std::vector<GroupRecord> list(bool all_failed) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, GroupRecord> held_;
  std::deque<GroupRecord> released_;
};

}  // namespace rankwise::coordinator
