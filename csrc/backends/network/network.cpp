#include "backends/network/network.h"

namespace rankwise::backends::network {

NetworkBackend::NetworkBackend(const Setup& setup, Options options)
    : options_(std::move(options)),
      monitor_(setup.monitor),
      p2p_(setup, options_.transport,
           options_.event_count != nullptr ? *options_.event_count : own_event_count_),
      peer_table_(setup, options_.transport),
      large_(peer_table_) {
  if (options_.event_count == nullptr) first_step_.emplace(peer_table_, monitor_);
}

void NetworkBackend::run(const Collective& call) {
  monitor_.entered(call.signature);
  run_algorithm(call.signature, [&](PeerTable& peer_table) {
    if (!first_step_) first_step_.emplace(peer_table, monitor_);
    if (!first_step_->run(call)) large_.run(call);
  });
}

void NetworkBackend::wake() {
  options_.transport->wake();
  p2p_.event_count().notify();
}

void NetworkBackend::finish() {
  p2p_.close();
  peer_table_.close();
}

}  // namespace rankwise::backends::network
