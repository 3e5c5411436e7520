#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "rankwise/detail/node.h"
#include "rpc/connection_manager.h"
#include "rpc/link.h"
#include "rpc/request_queue.h"

namespace rankwise::rpc {

/// Implements the methods of detail::Node. It pairs calls with their replies, and counts both.
class CallTable final : ConnectionManager::Listener {
 public:
  explicit CallTable(const detail::NodeOptions& options);
  ~CallTable() override;

  const ForkGuard& fork_guard() const { return fork_guard_; }
  ConnectionManager& connections() { return connections_; }

  std::vector<detail::Call> call(const std::vector<detail::Node::Order>& orders,
                                 std::string_view handler, Seconds timeout);
  void wait_for_room(const std::vector<detail::Link>& links);
  std::optional<detail::IncomingCall> take();
  void reply(const detail::IncomingCall& request, detail::Message message, bool raised);

  /// Changes the number of things that keep the node from being idle.
  void count(int change);
  std::optional<std::uint64_t> wait_until_idle(const Deadline& deadline);
  bool serves_here() const;

  void abandon_calls(std::string_view handler, const std::string& reason);
  void close(const std::string& reason);

 private:
  void received(const detail::Link& link, MessageHeader header,
                std::vector<detail::Block> parts) override;
  void ended(const detail::Link& link, const std::string& reason) override;

  std::size_t checked_size(const detail::Message& message) const;
  void wait_for_room(const std::vector<detail::Link>& links, int depth, const Deadline& deadline,
                     std::unique_lock<std::mutex>& lock);
  void abandon(const std::vector<std::weak_ptr<OutgoingMessage>>& messages);
  void time_out(LinkState& link, std::uint64_t id, Seconds timeout);
  void count_locked(int change);

  ForkGuard fork_guard_;
  const std::size_t max_message_bytes_;
  const bool reports_ends_;
  const bool in_order_;
  RequestQueue requests_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> closed_;  ///< The reason for closing.
  std::uint64_t next_id_ = 0;
  std::int64_t unfinished_ = 0;
  std::uint64_t begun_ = 0;

  ConnectionManager connections_;  ///< It comes last, since its thread uses the rest.
};

}  // namespace rankwise::rpc
