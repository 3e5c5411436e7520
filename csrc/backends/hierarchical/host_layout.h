#pragma once

#include <map>
#include <span>
#include <vector>

namespace rankwise::backends::hierarchical {

/// Says which ranks of a group share a host. Hosts are numbered in the order of their first rank,
/// which is their leader and does the network traffic of their small calls.
class HostLayout {
 public:
  /// `keys` has a number for each rank, equal for those of one host.
  HostLayout(int rank, std::span<const int> keys) : rank_(rank) {
    std::map<int, int> numbers;
    for (const int key : keys) {
      const int host = numbers.emplace(key, numbers.size()).first->second;
      if (host == hosts()) members_.emplace_back();
      places_.push_back({host, static_cast<int>(members_[host].size())});
      members_[host].push_back(size() - 1);
    }
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(places_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }

  int host_of(int rank) const { return places_[rank].host; }
  /// The rank's number among those of its host.
  int index_of(int rank) const { return places_[rank].index; }
  const std::vector<int>& members(int host) const { return members_[host]; }

  int host() const { return host_of(rank_); }
  bool is_leader() const { return index_of(rank_) == 0; }
  bool is_local(int rank) const { return host_of(rank) == host(); }
  const std::vector<int>& local_ranks() const { return members(host()); }

  std::vector<int> leaders() const {
    std::vector<int> firsts;
    firsts.reserve(members_.size());
    for (const std::vector<int>& ranks : members_) firsts.push_back(ranks.front());
    return firsts;
  }

 private:
  struct Place {
    int host;
    int index;
  };

  int rank_;
  std::vector<Place> places_;
  std::vector<std::vector<int>> members_;
};

}  // namespace rankwise::backends::hierarchical
