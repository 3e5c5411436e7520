#pragma once

#include <array>
#include <optional>

#include "transports/ucx/transport.h"

namespace rankwise::backends::ucx {

/// Tagged messages on one endpoint. A tag is the receiving wire's id and the channel. A small send
/// is done before its receive is posted, and the message then outlasts the connection.
class Wire final : public transport::Wire {
 public:
  explicit Wire(std::shared_ptr<Transport> owner);
  ~Wire() override;

  std::string address() const override;
  std::string describe(std::string_view address) const override;
  bool connect(std::string_view peer) override;
  bool watch(const std::function<void(int channel)>& news) override;
  std::unique_ptr<transport::Request> send(int channel, std::span<const std::byte> bytes) override;
  std::unique_ptr<transport::Request> receive(int channel, std::span<std::byte> room) override;
  std::unique_ptr<transport::Request> flush() override;
  void cut() override;
  std::string trouble() const override;

  // These need a Visit.

  /// Returns false if it has had an endpoint, or been cut.
  bool attach(ucp_ep_h endpoint);
  void sever(const std::string& trouble);

 private:
  class Posted;

  std::shared_ptr<Transport> owner_;
  Worker& worker_;
  /// Kept until connect(), for UCX's sockets. If it cannot accept a call, it tells neither end.
  std::optional<std::array<EventFd, 3>> reserve_{std::in_place};
  std::string place_;
  std::uint64_t id_ = 0;
  std::uint64_t peer_ = 0;
  ucp_ep_h endpoint_ = nullptr;
  bool attached_ = false;
  bool severed_ = false;
  std::string trouble_;
  std::function<void(int)> news_;
  std::vector<Posted*> pending_;
};

}  // namespace rankwise::backends::ucx
