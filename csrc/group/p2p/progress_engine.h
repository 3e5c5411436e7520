#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "group/group_context.h"
#include "group/p2p/matcher.h"

namespace rankwise::group {

/// Drives a group's sends and receives, with the threads, waits and errors around a Matcher. Any
/// thread that waits for a transfer advances them all. While none waits, one background thread
/// does.
class ProgressEngine {
 public:
  ProgressEngine(const std::shared_ptr<Backend>& backend, GroupContext& context);
  /// The group must have failed or closed.
  ~ProgressEngine();

  /// Tries for a short while to finish a valid call on host memory without allocating. If it
  /// returns false, nothing has happened.
  bool attempt(const Op& op);

  /// Starts valid transfers. Without `background`, the caller must wait for them next.
  void post(std::span<const TransferPtr> transfers, bool background);

  /// Advances until the transfer is done, or the caller's deadline has passed. After an exception
  /// the group has failed and the transfer is done. It also returns once `another_is_done`, if that
  /// is given, and whoever makes that true from outside this group's messages must call wake().
  void wait(Transfer& transfer, const Deadline& deadline,
            const std::function<bool()>& another_is_done = {});
  void wake();

  /// Returns what a valid probe would find at once.
  std::optional<Message> look(const Op& probe);

  /// Takes the place of a send or a receive that this rank cannot make.
  void refuse(const Op& op, std::string_view reason);

  /// Withdraws a receive, or else lets it finish and puts its message back.
  void cancel(const TransferPtr& receive);

  /// The other ranks for which sends on host memory were started, and have not finished.
  std::vector<int> awaited_receivers();

  /// Delivers the buffered sends that have returned, before this rank leaves. Their receivers take
  /// them whatever their programs are doing. It returns early if the group fails.
  void flush();

  /// Ends all transfers, and the background thread. The group must have failed.
  void stop();

 private:
  /// Runs `change` on the matcher, then finishes the transfers that have ended.
  template <class Change>
  bool update(Change change);

  bool advance();
  void fail_orphaned();
  void stalled(Transfer& transfer, Stall& stall, std::uint64_t& progress, bool is_endless);
  void note_caller();

  void wake_thread();
  void on_flush_request(int sender);
  void run_in_background();

  std::size_t eager_bytes(const Op& op) const {
    return op.peer == kAnySource ? kMaxEagerBytes : eager_bytes_[op.peer];
  }
  std::vector<int> needed_by(const Transfer& transfer) const;

  std::weak_ptr<Backend> backend_;  ///< A waiter locks it, to keep its memory mapped.
  GroupContext& context_;
  WaitMode wait_mode_;
  std::vector<std::size_t> eager_bytes_;  ///< By peer.

  std::mutex mutex_;
  std::optional<Matcher> matcher_;  ///< Empty once the group has failed.
  std::size_t in_flight_ = 0;
  bool unattended_ = false;    ///< Whether the background thread has transfers to advance.
  bool thread_awake_ = false;  ///< Whether it knows of those, or of the backlog.
  std::thread::id caller_;     ///< The first thread to make a call.
  bool has_one_caller_ = true;

  /// The network thread takes this lock, so it is never held for long. It is taken after `mutex_`.
  std::mutex thread_mutex_;
  std::condition_variable wanted_changed_;
  std::atomic<bool> wanted_{false};
  std::vector<int> leaving_;  ///< The ranks whose requests for a flush are new.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace rankwise::group
