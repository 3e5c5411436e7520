#pragma once

#include <memory>
#include <string>

#include "backends/network/large_collectives.h"
#include "backends/network/network_p2p.h"
#include "backends/network/recursive_doubling.h"

namespace rankwise::backends::network {

struct Options {
  std::string name;
  std::shared_ptr<transports::Transport> transport;
  /// A backend that is part of another gets that one's event count, which must outlive it. It then
  /// connects only when it is first used.
  EventCount* event_count = nullptr;
};

class NetworkBackend final : public Backend {
 public:
  /// All the group's ranks must call it.
  NetworkBackend(const Setup& setup, Options options);

  std::string name() const override { return options_.name; }
  P2PChannel& p2p() override { return p2p_; }
  /// The transport's thread needs a core too.
  WaitMode wait_mode() const override { return WaitMode::Yield; }
  void run(const Collective& call) override;
  void wake() override;
  void finish() override;

  /// Runs `algorithm(peer_table)` in place of one of its own. That must wait for its transfers.
  template <class Algorithm>
  void run_algorithm(const Signature& call, Algorithm algorithm) {
    peer_table_.begin(call);
    try {
      algorithm(peer_table_);
    } catch (...) {
      // Only aborting the connections makes the transport let go of the caller's buffers.
      const NoInterruptScope uninterrupted;
      if (peer_table_.busy()) peer_table_.close();
      throw;
    }
  }

 private:
  Options options_;
  Monitor& monitor_;
  EventCount own_event_count_;
  NetworkP2P p2p_;
  PeerTable peer_table_;
  LargeCollectives large_;
  std::optional<RecursiveDoubling> first_step_;
};

}  // namespace rankwise::backends::network
