#pragma once

#include <array>
#include <optional>

#include "transports/ucx/transport.h"

namespace rankwise::transports::ucx {

/// Sends tagged messages on one endpoint. A tag is the receiving connection's id and the channel. A
/// small send is done before its receive is posted, and the message then outlasts the connection.
class Connection final : public transports::Connection {
 public:
  explicit Connection(std::shared_ptr<Transport> owner);
  ~Connection() override;

  std::string address() const override;
  std::string describe(std::string_view address) const override;
  std::unique_ptr<transports::Request> connect(std::string_view peer) override;
  bool watch(const std::function<void(int channel)>& on_end) override;
  std::unique_ptr<transports::Request> send(int channel, std::span<const std::byte> bytes,
                                            Content content) override;
  std::unique_ptr<transports::Request> receive(int channel, std::span<std::byte> room) override;
  std::unique_ptr<transports::Request> flush() override;
  void abort() override;
  std::string error_text() const override;

  // These need a Lock.

  /// Returns false if it has had an endpoint, or was aborted.
  bool attach(ucp_ep_h endpoint);
  void shut_down(const std::string& error_text);

 private:
  class Posted;
  class Connecting;

  std::shared_ptr<Transport> owner_;
  Worker& worker_;
  /// These reserve descriptors until connect(), since UCX tells neither end if it cannot accept.
  std::optional<std::array<EventFd, 3>> reserve_{std::in_place};
  std::string place_;
  std::uint64_t id_ = 0;
  std::uint64_t peer_ = 0;
  ucp_ep_h endpoint_ = nullptr;
  bool attached_ = false;
  bool shut_down_ = false;
  std::string error_;
  std::function<void(int)> on_receive_;
  std::vector<Posted*> pending_;
};

}  // namespace rankwise::transports::ucx
