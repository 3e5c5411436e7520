#pragma once

#include <unordered_set>

#include "net/server.h"
#include "store/key_service.h"
#include "coordinator/coordinator.h"

namespace rankwise::store {

/// Decodes what clients send, and hands it to the keys or to the jobs.
class Service final : public net::Service {
 public:
  Service(net::Loop& loop, bool rank_0_hosts, JoinRequest host = {})
      : registry_(loop, rank_0_hosts, std::move(host)) {}

  /// Whether a job is running, or another process is connected for more than the next job.
  bool in_use() const;

  void arrived(net::Peer& peer) override;
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override;
  void cancel(net::Peer& peer, std::uint32_t id) override;
  void notification(net::Peer& peer, std::string_view payload) override;
  void gone(net::Peer& peer, const net::CloseInfo& close_info) override;

 private:
  Process self_ = Process::self();
  std::unordered_set<net::Peer*> outsiders_;
  KeyService keys_;
  Registry registry_;
};

}  // namespace rankwise::store
