#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "coordinator/protocol.h"
#include "net/server.h"

namespace rankwise::coordinator {

/// The coordinator's one way to wait for a set of ranks. A round collects a payload from each
/// participant, and then gives the same reply to all the requests that wait for it. Joining,
/// changes of membership, barriers and queries are all rounds.
class Round {
 public:
  /// `finish` runs when no participant is pending or the time limit has passed. It may run again
  /// until the owner replies, and destroys the Round.
  Round(net::Loop& loop, std::set<int> participants, std::function<void()> finish)
      : pending_(std::move(participants)), finish_(finish), timer_(loop, std::move(finish)) {}

  /// Returns the participants 0 to `count` - 1.
  static std::set<int> first(int count);

  const std::set<int>& pending() const { return pending_; }
  const Payloads& payloads() const { return payloads_; }
  /// Encodes them for decode_payloads(). Leaving out the empty ones keeps a large job's reply
  /// short.
  std::string encode_payloads(bool with_empty) const;

  /// Adds a request that waits for the reply. `participant` is set if it may be withdrawn.
  void add_waiter(net::Peer& peer, std::uint32_t id, int participant = -1);
  void remove_waiters(const net::Peer& peer);
  bool has_waiters() const { return !waiters_.empty(); }

  /// Shortens the time limit to `timeout` from now, unless it is shorter already.
  void limit(Seconds timeout);

  /// These may finish the round. After drop() it neither waits for the participant nor counts it.
  void arrive(int participant, std::string payload = {});
  void drop(int participant);
  /// As drop(), but it never finishes the round.
  void exclude(int participant);

  /// Takes back the arrival of a request that has stopped waiting, so its participant may come
  /// again. Returns who is to blame: those who never came while it waited, or else those who came
  /// and were withdrawn first. Returns nothing if the request does not wait here.
  std::optional<std::vector<int>> withdraw(const net::Peer& peer, std::uint32_t id);

  void reply(std::string payload) const;
  void reject(const Failure& failure) const;

 private:
  struct Waiter {
    net::Peer* peer;
    std::uint32_t id;
    int participant;
    std::uint64_t earlier_withdrawals;
  };

  void finish_if_complete() const;

  std::set<int> pending_;
  Payloads payloads_;
  std::vector<Waiter> waiters_;
  std::uint64_t withdrawals_ = 0;
  std::map<int, std::uint64_t> last_withdrawal_;  ///< By participant.
  std::function<void()> finish_;
  Deadline deadline_ = Deadline::never();
  net::Timer timer_;
};

}  // namespace rankwise::coordinator
