#pragma once

#include <deque>
#include <map>
#include <memory>

#include "backends/network/connector.h"

namespace rankwise::backends::network {

/// The connections that carry a group's collectives, and the waits on them. One thread uses it at a
/// time.
class PeerTable {
 public:
  /// Messages between two ranks meet their receives in order on each of these.
  enum Channel : std::uint8_t { FirstStep, Parts, Results };

  PeerTable(const Setup& setup, std::shared_ptr<Transport> transport);

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The rank that is `distance` places further in a ring.
  int after(int distance) const { return (rank_ + size_ + distance) % size_; }

  /// Says what the waits that follow are for.
  void begin(const Signature& call);

  /// Makes the missing connections to these peers. Each of them must be asking for this rank too.
  void connect(std::vector<int> peers);
  Connection& connection(int peer) { return *connections_.at(peer); }

  /// These start a transfer, unless it is empty.
  void send(int peer, Channel channel, ConstBytes bytes);
  void receive(int peer, Channel channel, Bytes room);

  /// The number of transfers started so far.
  std::uint64_t mark() const { return finished_ + started_.size(); }
  bool busy() const { return !started_.empty(); }
  /// Waits for those before the mark.
  void wait_until(std::uint64_t mark);
  void wait_all() { wait_until(mark()); }

  /// Waits for a request that the caller keeps.
  void await(int peer, Request& request);

  /// Delivers what was sent, and then aborts all connections, also if an interrupt throws. Aborting
  /// at once could reset a socket, and destroy bytes that a finished call had written.
  void close();

 private:
  struct Started {
    int peer;
    std::unique_ptr<Request> request;
  };

  int rank_;
  int size_;
  Monitor& monitor_;
  Connector connector_;
  Signature call_;
  Content content_ = Content::Other;
  std::map<int, std::unique_ptr<Connection>> connections_;
  std::deque<Started> started_;
  std::uint64_t finished_ = 0;
  bool closed_ = false;
};

}  // namespace rankwise::backends::network
