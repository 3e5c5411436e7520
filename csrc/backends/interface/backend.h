#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/collective.h"
#include "backends/interface/mail.h"

namespace rankwise::backends {

/// Moves a group's bytes. The group has validated and ordered the calls, and owns every error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;

  /// Runs one collective; never two at once. It writes no output before it has seen that all ranks
  /// have the same signature. After an exception it is not called again.
  virtual void run(const Collective& call) = 0;

  virtual Mail& mail() = 0;

  /// Makes the waits in run() and on the mail's bell look at the Monitor. Any thread may call it.
  virtual void wake() = 0;

  /// Whether this host has more ranks than cores, so that a spinning waiter would delay the others.
  virtual bool crowded() const = 0;
};

/// A rank that a wait still needs.
struct Absentee {
  int rank = 0;
  std::optional<Signature> last_call{};
};

/// One wait, from its first sleep on.
struct Stall {
  std::optional<Clock::time_point> since;
  bool warned = false;
};

/// How a backend reports to its group.
class Monitor {
 public:
  virtual ~Monitor() = default;

  /// Call before each sleep. Throws if the wait must end: for a failure, an interrupt, a timeout,
  /// or an absentee that has left. `absent` runs after the group's state has been read, so a rank
  /// that did its part and then left is never blamed.
  virtual void stalled(Stall& stall, const Signature& call,
                       const std::function<std::vector<Absentee>()>& absent) = 0;

  /// `calls` has each rank's signature.
  [[noreturn]] virtual void mismatch(std::span<const Signature> calls) = 0;
};

/// What a backend is made from. Only the monitor outlives the making.
struct Setup {
  int rank;
  int size;
  Monitor& monitor;
  Seconds timeout;
  /// Text that only this group's ranks can compute, the same for the same label.
  std::function<std::string(std::string_view label)> sign;
  /// Waits for all ranks, and returns their notes that are not empty. Use each name once.
  std::function<std::map<int, std::string>(std::string_view name, std::string note)> meet;
  /// Throws if the group has failed or the caller was interrupted.
  std::function<void()> check;
};

}  // namespace rankwise::backends
