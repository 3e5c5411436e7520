#include "backends/network/network.h"

#include "backends/network/large_collectives.h"
#include "backends/network/network_p2p.h"
#include "backends/network/recursive_doubling.h"

namespace rankwise::backends::network {
namespace {

class NetworkBackend final : public Backend {
 public:
  NetworkBackend(const Setup& setup, Options options)
      : options_(std::move(options)),
        monitor_(setup.monitor),
        p2p_(setup, options_.transport,
             options_.event_count != nullptr ? *options_.event_count : own_event_count_),
        peer_table_(setup, options_.transport),
        large_(peer_table_) {
    if (options_.event_count == nullptr) first_step_.emplace(peer_table_, monitor_);
  }

  std::string name() const override { return options_.name; }
  P2PChannel& p2p() override { return p2p_; }
  /// The transport's thread needs a core too.
  bool oversubscribed() const override { return true; }

  void wake() override {
    options_.transport->wake();
    p2p_.event_count().notify();
  }

  void run(const Collective& call) override {
    monitor_.entered(call.signature);
    peer_table_.begin(call.signature);
    try {
      if (!first_step_) first_step_.emplace(peer_table_, monitor_);
      if (!first_step_->run(call)) large_.run(call);
    } catch (...) {
      // Only cutting the wires makes the transport let go of the caller's buffers.
      const NoInterruptScope uninterrupted;
      if (peer_table_.busy()) peer_table_.close();
      throw;
    }
  }

  void finish() override {
    p2p_.close();
    peer_table_.close();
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

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, Options options) {
  return std::make_unique<NetworkBackend>(setup, std::move(options));
}

}  // namespace rankwise::backends::network
