#pragma once

#include <vector>

#include "backends/interface/scratch.h"
#include "backends/network/peer_table.h"

namespace rankwise::backends::network {

/// The schedules for calls too large to ride with their signatures, once the ranks have agreed.
/// Bytes travel straight from and to the caller's buffers, and no rank sends or receives any twice.
class LargeCollectives {
 public:
  explicit LargeCollectives(PeerTable& peer_table) : peer_table_(peer_table) {}

  void run(const Collective& call);

 private:
  void broadcast(const Collective& call);
  void exchange(const Collective& call);
  void reduce(const Collective& call);

  PeerTable& peer_table_;
  Scratch scratch_;
  std::vector<const std::byte*> sources_;
};

}  // namespace rankwise::backends::network
