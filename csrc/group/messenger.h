#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backends/interface/backend.h"
#include "group/health.h"
#include "group/journal.h"
#include "group/matcher.h"

namespace rankwise::group {

/// A group's sends and receives: the threads, waits and errors around a Matcher. Whoever waits for
/// a transfer advances them all. For the times when nobody waits, there is one background thread.
class Messenger {
 public:
  Messenger(const std::shared_ptr<backends::Backend>& backend, Health& health, Journal& journal);
  /// The group must have failed or closed.
  ~Messenger();

  /// Tries a valid call on host memory without allocating, for a short while. Returns whether
  /// it is done. If not, nothing has happened.
  bool attempt(const Op& op);

  /// Starts valid transfers. Without `background`, the caller must wait for them next.
  void post(std::span<const TransferPtr> transfers, bool background);

  /// Advances until the transfer is done, or the caller's deadline has passed. After an exception
  /// the group has failed and the transfer is done.
  void wait(Transfer& transfer, const Deadline& deadline);

  /// Ends all transfers, and the background thread. The group must have failed.
  void stop();

 private:
  /// Runs `change` on the matcher, then finishes the transfers that have ended.
  template <class Change>
  bool update(Change change);

  bool advance();
  void abandon_deserted();
  void run_in_background();

  std::vector<int> needed_by(const Transfer& transfer) const;
  Failure report(const Matcher::Mismatch& mismatch) const;

  std::weak_ptr<backends::Backend> backend_;  ///< A waiter holds it, to keep the bell mapped.
  Health& health_;
  Journal& journal_;  ///< Written under the lock.
  bool crowded_;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::optional<Matcher> matcher_;  ///< Empty once the group has failed.
  std::size_t in_flight_ = 0;
  bool unattended_ = false;  ///< Whether the background thread has work.
  std::thread thread_;
};

}  // namespace rankwise::group
