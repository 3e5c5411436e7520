#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "net/server.h"
#include "store/key_table.h"

namespace rankwise::store {

/// The server's keys, and the requests that wait for them.
class KeyService {
 public:
  void request(net::Peer& peer, std::uint32_t id, KeyRequest request);
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer);

  /// These take a request to set one key, which names the log.
  void post(const KeyRequest& entry);
  void post_on_disconnect(net::Peer& peer, const KeyRequest& entry);

 private:
  using Caller = std::pair<net::Peer*, std::uint32_t>;

  /// It watches one missing key at a time, so that a `set` looks only at those it may release.
  struct Waiter {
    KeyRequest request;
    std::size_t watched = 0;
  };
  using Waiters = std::map<Caller, Waiter>;

  void release(const std::string& key);
  void advance(Caller caller, Waiter waiter);
  Waiter remove(Waiters::iterator waiter);

  KeyTable table_;
  Waiters waiters_;
  std::set<std::pair<std::string, Caller>> watchers_;
  std::map<net::Peer*, std::pair<std::string, std::string>> on_disconnect_;
};

}  // namespace rankwise::store
