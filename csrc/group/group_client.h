#pragma once

#include <mutex>

#include "coordinator/client.h"
#include "group/identity.h"

namespace rankwise::group {

/// One group's use of the job's connection to the coordinator. Any thread may use it. After
/// disconnect() it behaves as if the coordinator did not answer.
class GroupClient {
 public:
  /// `world` is the coordinator of a larger job that has these ranks, if there is one.
  GroupClient(Identity identity, coordinator::ClientPtr coordinator,
              std::weak_ptr<coordinator::CoordinatorClient> world);

  const Identity& identity() const { return identity_; }
  /// Returns the group's rank for a global one, if that is a member.
  std::optional<int> rank_of(int global_rank) const;

  /// Returns null after disconnect().
  coordinator::ClientPtr coordinator() const;
  void disconnect();
  coordinator::ClientPtr world_coordinator() const { return world_.lock(); }

  void publish(Event::Kind kind, std::optional<Failure> failure, std::string text = {}) const;
  coordinator::Payloads query(Query query) const;
  /// Returns the line of the user's code that each rank is at, by global rank, as far as known.
  coordinator::Payloads user_lines() const;

  /// Returns "rank 3 (node-b, pid 4121)", or "ranks 0-2, 4-7" for many, always in global ranks. It
  /// may wait up to a second for the coordinator.
  std::string name(const std::vector<int>& ranks) const {
    return name_global(identity_.to_global(ranks));
  }
  std::string name_global(const std::vector<int>& ranks) const;
  /// Names this rank in the same way, without waiting.
  std::string own_name() const {
    return coordinator::describe_rank(identity_.global_rank(), Process::self());
  }

 private:
  const Identity identity_;
  std::map<int, int> ranks_;  ///< By global rank.
  mutable std::mutex mutex_;
  coordinator::ClientPtr coordinator_;
  const std::weak_ptr<coordinator::CoordinatorClient> world_;
};

}  // namespace rankwise::group
