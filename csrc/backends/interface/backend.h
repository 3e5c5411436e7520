#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/collective.h"
#include "backends/interface/p2p_channel.h"
#include "backends/interface/timestamp_hook.h"
#include "base/failure.h"

namespace rankwise::backends {

/// Moves a group's bytes. The group has validated and ordered the calls, and owns every error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;

  /// Runs one collective; never two at once. It writes no output before it has seen that all ranks
  /// have compatible signatures. After an exception it is not called again, unless that came
  /// from Monitor::compare.
  virtual void run(const Collective& call) = 0;

  virtual P2PChannel& p2p() = 0;

  /// Makes the waits in run() and on the mail's bell look at the Monitor. Any thread may call it.
  virtual void wake() = 0;

  /// Whether this host has more ranks than cores, so that a spinning waiter would delay the others.
  virtual bool oversubscribed() const = 0;

  /// One that run() laps as each wait begins, and while it lasts. Null if it does not.
  virtual TimestampHook* timestamp_hook() { return nullptr; }

  /// The last call, before the peers hear that this rank has left. Delivers what finished calls
  /// have sent, to those who may still need it. An interrupt cuts that short.
  virtual void finish() {}
};

/// A rank that a wait still needs.
struct PendingRank {
  int rank = 0;
  std::optional<Signature> last_call{};
  bool indirect = false;  ///< It may only be waiting for other ranks, so a report must ask around.
};

/// One wait, from its first sleep on.
struct Stall {
  std::optional<Clock::time_point> since;
  bool warned = false;
  std::shared_ptr<void> registration;  ///< While this lives, other ranks can ask about the wait.
};

/// How a backend reports to its group.
class Monitor {
 public:
  virtual ~Monitor() = default;

  /// Call before each sleep. Throws if the wait must end: for a failure, an interrupt, a timeout,
  /// or an absentee that has left. `absent` runs after the group's state has been read, so a rank
  /// that did its part and then left is never blamed.
  virtual void stalled(Stall& stall, const Signature& call,
                       const std::function<std::vector<PendingRank>()>& absent) = 0;

  /// Call it if the ranks' signatures are not all equal. It throws unless they are compatible.
  virtual void compare(std::span<const Signature> calls) = 0;

  /// Says which call this rank has reached. A backend that reports relaying absentees must.
  virtual void entered(const Signature& call) = 0;

  /// Whether the rank has left the group, or the group has failed for everyone.
  virtual bool gone(int rank) const = 0;

  /// Fails the group, because this rank `trouble` (such as "cannot connect with") that rank.
  virtual void connection_failed(int rank, Failure::Kind kind, std::string_view trouble,
                                 std::string_view details) = 0;
};

/// Carries short texts between ranks by way of the store, for those who have no connection yet.
class OobChannel {
 public:
  using Reader = std::function<void(int sender, std::string text)>;

  virtual ~OobChannel() = default;

  /// It does not wait.
  virtual void write(int rank, const std::string& topic, std::string_view text) = 0;

  /// `reader` gets the topic's letters, earlier ones too, on any thread. It must not block, or call
  /// the OobChannel. Null stops it.
  virtual void listen(const std::string& topic, Reader reader) = 0;
};

/// What a backend is made from. Only the monitor and the courier outlive the making.
struct Setup {
  int rank;
  int size;
  Monitor& monitor;
  OobChannel& oob;
  Seconds timeout;
  /// Text that only this group's ranks can compute, the same for the same label.
  std::function<std::string(std::string_view label)> sign;
  /// Waits for all ranks. Use each name once.
  std::function<void(std::string_view name)> barrier;
  /// Throws if the group has failed or the caller was interrupted.
  std::function<void()> check;
};

}  // namespace rankwise::backends
