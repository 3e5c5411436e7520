// A client of torch's TCPStore, as far as one key needs it. A request is an opcode and its fields,
// which happen to be encoded as ours are. The server closes the connection on any error.

#include <fmt/format.h>
#include <sys/socket.h>

#include <optional>

#include "base/environment.h"
#include "base/serialize.h"
#include "bootstrap/rendezvous_stores.h"
#include "net/address.h"

namespace rankwise::bootstrap {
namespace {

enum class Opcode : std::uint8_t { Validate = 0, CompareSet = 2, Get = 3, Add = 4, Wait = 6 };

constexpr std::uint32_t kMagic = 0x3C85F7CE;

class TorchrunStore final : public RendezvousStore {
 public:
  TorchrunStore(net::Endpoint agent, Fd socket, const Deadline& deadline)
      : agent_(std::move(agent)), socket_(std::move(socket)), deadline_(deadline) {}

  /// Returns whether the other end is torch's store, in which an unused counter is 0.
  bool validate() {
    send(Opcode::Validate, kMagic, Opcode::Add, "/rankwise/zero", std::int64_t{0});
    return net::receive(socket_, sizeof(std::int64_t), deadline_) == encode(std::int64_t{0});
  }

  std::string get(const std::string& /*key*/, std::optional<Seconds> timeout) override {
    const Deadline deadline(timeout.value_or(Seconds{1}));
    send(Opcode::Wait, std::vector{key_});
    if (net::receive(socket_, 1, deadline).empty() && deadline.passed()) return {};
    send(Opcode::Get, key_);
    return receive_text();
  }

  std::string compare_set(const std::string& /*key*/, const std::string& expected,
                          const std::string& value) override {
    send(Opcode::CompareSet, key_, expected, value);
    return value_ = receive_text();
  }

  /// The key stays, because a Get of a missing key is an error, and may follow a Wait at any time.
  bool delete_key(const std::string& key) override {
    return compare_set(key, std::string(value_), "").empty();
  }

  std::string local_address() const override {
    const std::string own = net::bound_address(socket_.get());
    return own.empty() || net::is_loopback(own) ? agent_.host : own;
  }

 private:
  /// A request is far smaller than a socket's buffer, and a failure shows in the reply.
  template <class... Fields>
  void send(const Fields&... fields) {
    const std::string request = encode(fields...);
    ::send(socket_.get(), request.data(), request.size(), MSG_NOSIGNAL);
  }

  std::string receive(std::size_t bytes) {
    const Deadline deadline(std::max<Seconds>(deadline_.left(), Seconds{2}));
    std::string reply =
        net::receive(socket_, std::min<std::uint64_t>(bytes, kMaxAddressBytes), deadline);
    if (reply.size() == bytes) return reply;
    throw RendezvousError(
        fmt::format("torchrun's store at {} has stopped answering", agent_.describe()));
  }

  std::string receive_text() {
    return receive(decode<std::uint64_t>(receive(sizeof(std::uint64_t))));
  }

  net::Endpoint agent_;
  Fd socket_;
  Deadline deadline_;
  // The key ignores the restart count, since a job's agents may count restarts differently. An
  // address left from an earlier attempt leads to a store that no longer answers.
  std::string key_ = "/rankwise/" + env::setting("TORCHELASTIC_RUN_ID").value_or("");
  std::string value_;
};

}  // namespace

std::unique_ptr<RendezvousStore> torchrun_store(const net::Endpoint& agent,
                                                const Deadline& deadline) {
  std::string why;
  Fd socket = net::connect_to(agent, deadline, why);
  if (!socket) return nullptr;
  auto rendezvous_store = std::make_unique<TorchrunStore>(agent, std::move(socket), deadline);
  if (!rendezvous_store->validate()) return nullptr;
  return rendezvous_store;
}

}  // namespace rankwise::bootstrap
