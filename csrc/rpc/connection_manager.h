#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "net/client.h"
#include "net/server.h"
#include "rpc/link.h"

namespace rankwise::rpc {

/// A node's connections, accepted or dialed, as links that carry whole messages.
class ConnectionManager final : net::Service {
 public:
  /// It is called on the loop's thread. An exception from received() ends the link.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void received(const detail::Link& link, MessageHeader header,
                          std::vector<detail::Block> parts) = 0;
    virtual void ended(const detail::Link& link, const std::string& reason) = 0;
  };

  /// Messages up to this size are accepted under any limit.
  static constexpr std::size_t kLeastLimit = std::size_t{1} << 20;

  ConnectionManager(const std::string& token, std::size_t max_message_bytes, Listener& listener);

  net::Loop& loop() { return *loop_; }

  int listen(const net::Endpoint& endpoint);
  detail::Link connect(const net::Endpoint& endpoint, const std::string& name,
                       std::vector<int> ranks, const Deadline& deadline);

  /// As net::Server::refusals.
  std::string refusals();

  /// Returns the links that have not ended.
  std::vector<detail::Link> links();

  /// Delivers what was sent, and ends every link. It must come before the destructor.
  void close();

 private:
  void arrived(net::Peer& peer) override;
  void part(net::Peer& peer, detail::Block block) override;
  void notification(net::Peer& peer, std::string_view payload) override;
  void gone(net::Peer& peer, const net::CloseInfo& close_info) override;
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override;
  void cancel(net::Peer& /*peer*/, std::uint32_t /*id*/) override {}

  void add(const detail::Link& link);
  void add_part(LinkState& link, detail::Block block) const;
  void deliver(const detail::Link& link, std::string_view header);
  void end(const detail::Link& link, const std::string& reason);

  const net::Key key_;
  const std::size_t limit_;
  Listener& listener_;

  // Only the loop's thread uses these.
  std::optional<net::Server> server_;
  std::unordered_map<net::Peer*, detail::Link> accepted_;
  std::vector<detail::Link> links_;
  std::uint64_t next_number_ = 0;

  std::mutex mutex_;  ///< It guards these two, and is held throughout close().
  std::vector<std::unique_ptr<net::Client>> clients_;
  bool closed_ = false;

  std::shared_ptr<net::Loop> loop_ = std::make_shared<net::Loop>();
};

}  // namespace rankwise::rpc
