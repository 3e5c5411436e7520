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

  /// Runs one collective at a time. It writes no output until it has seen that all ranks have
  /// compatible signatures. After an exception it is not called again, unless Monitor::compare
  /// threw it.
  virtual void run(const Collective& call) = 0;

  /// Returns memory that this host's other ranks can read, or null if the backend has no use for
  /// such. All ranks call it in a collective's place, after they have agreed on that.
  virtual std::shared_ptr<std::byte> allocate(const Signature& /*call*/, std::size_t /*bytes*/) {
    return nullptr;
  }

  virtual P2PChannel& p2p() = 0;

  /// Wakes the threads that wait for it, so that they check the Monitor. Any thread may call it.
  virtual void wake() = 0;

  /// It depends on whether this host has a core for each rank.
  virtual WaitMode wait_mode() const = 0;

  /// If this is not null, run() stamps it as each wait begins and while it lasts.
  virtual TimestampHook* timestamp_hook() { return nullptr; }

  /// Delivers what finished calls have sent, just before the peers are told that this rank has
  /// left. An interrupt cuts it short.
  virtual void finish() {}
};

/// A rank that a wait still needs.
struct PendingRank {
  int rank = 0;
  std::optional<Signature> last_call{};
  bool indirect = false;  ///< It may itself be waiting for others, so a report must query them.
};

/// The state of one wait, from its first sleep on.
struct Stall {
  std::optional<Clock::time_point> since;
  bool warned = false;
  std::shared_ptr<void> registration;  ///< While this lives, other ranks can ask about the wait.
};

/// How a backend reports to its group.
class Monitor {
 public:
  virtual ~Monitor() = default;

  /// Call it before each sleep. It throws if the wait must end for a failure, an interrupt, a
  /// timeout, or a pending rank that has left. `absent` runs after the group's state has been read,
  /// so a rank that did its part and then left is never blamed.
  virtual void stalled(Stall& stall, const Signature& call,
                       const std::function<std::vector<PendingRank>()>& absent) = 0;

  /// Call it if the ranks' signatures are not all equal. It throws unless they are compatible.
  virtual void compare(std::span<const Signature> calls) = 0;

  /// Says which call this rank has reached. A backend whose pending ranks are indirect must call
  /// it.
  virtual void entered(const Signature& call) = 0;

  /// Whether the rank has left the group, or the group has failed for everyone.
  virtual bool gone(int rank) const = 0;

  /// Fails the group with the text "<this rank> <verb> <that rank>: <details>".
  virtual void connection_failed(int rank, Failure::Kind kind, std::string_view verb,
                                 std::string_view details) = 0;
};

/// Carries short out-of-band messages through the coordinator, for ranks that are not connected
/// yet.
class OobChannel {
 public:
  using Reader = std::function<void(int sender, std::string text)>;

  virtual ~OobChannel() = default;

  /// It does not wait.
  virtual void write(int rank, const std::string& topic, std::string_view text) = 0;

  /// `reader` gets the topic's messages, including earlier ones, on any thread. It must not block
  /// or call the OobChannel. A null reader stops listening.
  virtual void listen(const std::string& topic, Reader reader) = 0;
};

/// What a backend is made from. Only `monitor` and `oob` outlive its construction.
struct Setup {
  int rank;
  int size;
  Monitor& monitor;
  OobChannel& oob;
  Seconds timeout;
  /// Returns a text that only this group's ranks can compute from the label.
  std::function<std::string(std::string_view label)> sign;
  /// Waits for all ranks. Use each name once.
  std::function<void(std::string_view name)> barrier;
  /// Throws if the group has failed or the caller was interrupted.
  std::function<void()> check;
};

}  // namespace rankwise::backends
