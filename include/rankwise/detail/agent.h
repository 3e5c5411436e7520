#pragma once

// A group's Nodes, by name. Not API.

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/detail/node.h"
#include "rankwise/rpc.h"

namespace rankwise::detail {

class RANKWISE_API Agent {
 public:
  /// Collective. Every worker gets every `note`.
  Agent(const std::string& name, const rpc::Options& options, std::string_view note = {});

  /// By rank in the group.
  const std::vector<std::string>& names() const { return names_; }
  const std::vector<std::string>& notes() const { return notes_; }
  int rank() const { return rank_; }
  Node& node() { return *node_; }

  /// Throws std::invalid_argument, which lists the names, if there is no such worker.
  int rank_of(std::string_view name) const;

  Call call(int rank, std::string_view handler, Message message, std::optional<Seconds> timeout);

  /// As sync_rpc.
  void sync(std::optional<Seconds> timeout);
  void close();

 private:
  struct Peer {
    std::string host;
    int port = 0;
    int global_rank = 0;
    std::mutex dialing;
    Link link;
  };

  void check_names() const;
  Link link_to(int rank, Seconds timeout);
  Group sync_group();

  int rank_ = 0;
  Seconds timeout_{};
  std::vector<std::string> names_;
  std::vector<std::string> notes_;
  std::vector<Peer> peers_;
  std::optional<Node> node_;

  std::mutex mutex_;
  /// A group of its own, so that sync() is not ordered with the program's calls.
  std::optional<Group> sync_group_;
  std::optional<PeerLostError> loss_;
};

}  // namespace rankwise::detail
