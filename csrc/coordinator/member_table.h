#pragma once

#include <deque>
#include <unordered_map>

#include "coordinator/roster.h"
#include "net/server.h"

namespace rankwise::coordinator {

/// The ranks of one job as its coordinator knows them: their connections, processes and hosts.
class MemberTable {
 public:
  struct Member {
    net::Peer* peer = nullptr;  ///< It is null once the rank is gone.
    Process process;
    int host = 0;
    net::Endpoint standby;
    bool standby_on_all_interfaces = false;
    std::string reached_address;  ///< Where the rank has reached the coordinator.
    bool lost = false;
  };

  /// `host_rank` runs the coordinator. `store_address` is as in JobInfo, if it is known already.
  MemberTable(std::optional<int> host_rank, std::string store_address)
      : host_rank_(host_rank), store_address_(std::move(store_address)) {}

  void add(int rank, net::Peer& peer, const JoinRequest& request);
  /// The table keeps the latest of the ranks that are gone, for their names in errors and reports.
  void remove(int rank, bool lost);

  const std::map<int, Member>& all() const { return members_; }
  const Member& at(int rank) const { return members_.at(rank); }
  /// Returns null for a rank that is gone, or never was one.
  net::Peer* peer(int rank) const;
  std::optional<int> rank_of(const net::Peer& peer) const;
  int present() const { return static_cast<int>(ranks_.size()); }
  std::optional<int> host_rank() const { return host_rank_; }
  const std::string& store_address() const { return store_address_; }

  View view_of(std::uint32_t epoch, const std::vector<int>& ranks) const;
  Contacts contacts() const;

  /// Does nothing if the rank is gone.
  void send(int rank, const Event& event) const;
  void send_to_all(const std::vector<Event>& events) const;

 private:
  std::optional<int> host_rank_;
  std::string store_address_;
  std::map<int, Member> members_;
  std::unordered_map<const net::Peer*, int> ranks_;
  std::unordered_map<std::string, int> host_numbers_;
  std::deque<int> gone_;  ///< The oldest comes first.
  std::size_t most_present_ = 0;
};

}  // namespace rankwise::coordinator
