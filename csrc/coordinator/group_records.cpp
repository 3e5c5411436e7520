#include "coordinator/group_records.h"

namespace rankwise::coordinator {

void GroupRecords::hold(const std::string& id) {
  const std::lock_guard lock(mutex_);
  held_.try_emplace(id, GroupRecord{id, true});
}

void GroupRecords::note_formed(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto found = held_.find(id); found != held_.end()) found->second.formed = true;
}

void GroupRecords::note_view(const std::string& id, MembershipResult result) {
  const std::lock_guard lock(mutex_);
  if (const auto found = held_.find(id); found != held_.end()) {
    found->second.last = std::move(result);
  }
}

void GroupRecords::release(const std::string& id) {
  constexpr std::size_t kMostReleased = 16;
  const std::lock_guard lock(mutex_);
  auto node = held_.extract(id);
  if (!node || !node.mapped().last) return;
  node.mapped().held = false;
  released_.push_back(std::move(node.mapped()));
  if (released_.size() > kMostReleased) released_.pop_front();
}

std::vector<GroupRecord> GroupRecords::list(bool all_failed) const {
  const std::lock_guard lock(mutex_);
  std::vector<GroupRecord> all(released_.begin(), released_.end());
  for (const auto& [id, record] : held_) all.emplace_back(record).formed |= all_failed;
  return all;
}

}  // namespace rankwise::coordinator
