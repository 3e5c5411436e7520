#pragma once

#include <functional>
#include <map>
#include <vector>

#include "net/loop.h"
#include "net/socket.h"

namespace rankwise::coordinator {

/// Tells dead ranks from those that are only silent. A rank's standby listens for as long as the
/// rank lives, so its host refuses a connection to that port only after its death. It lives on its
/// loop's thread.
class DeathProbes {
 public:
  /// `ended` runs whenever probes have ended, with the ranks that they have proved dead. It may
  /// destroy this object.
  DeathProbes(net::Loop& loop, std::function<void(const std::vector<int>&)> ended)
      : ended_(std::move(ended)), timer_(loop, [this] { sweep(); }) {}

  /// It keeps trying until the deadline, since a dying process closes its sockets one by one.
  void start(int rank, net::Endpoint standby, const Deadline& deadline);
  void cancel(int rank) { probes_.erase(rank); }
  void clear() { probes_.clear(); }
  std::vector<int> ranks() const;
  bool empty() const { return probes_.empty(); }

 private:
  struct Probe {
    net::Endpoint standby;
    Deadline deadline;
    Fd socket{};
    Seconds pause{0.001};
    Deadline next_attempt{Seconds{0}};
  };

  void sweep();
  /// Returns whether the connection was refused. `room` is how many more sockets may be opened.
  static bool advance(Probe& probe, int& room);

  std::function<void(const std::vector<int>&)> ended_;
  std::map<int, Probe> probes_;
  net::Timer timer_;
};

}  // namespace rankwise::coordinator
