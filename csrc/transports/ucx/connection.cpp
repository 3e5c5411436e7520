#include "transports/ucx/connection.h"

#include <atomic>
#include <cstring>
#include <utility>

namespace rankwise::transports::ucx {
namespace {

using transports::Request;
using Lock = Worker::Lock;

constexpr ucp_tag_t kChannelBits = 0xff;
constexpr int kWelcome = 0xff;  ///< On this channel the accepting end says that it has accepted.
constexpr int kOutgoing = -1;

ucp_tag_t tag_of(std::uint64_t connection, int channel) { return connection << 8 | channel; }

}  // namespace

class Connection::Posted final : public Request {
 public:
  /// `channel` is that of a receive, or kOutgoing.
  Posted(Connection& connection, int channel) : connection_(connection), channel_(channel) {}
  ~Posted() override {
    if (state_ != Done) connection_.abort();
  }

  State wait() override {
    if (state_ == Pending) connection_.worker_.wait([this] { return state_ != Pending; });
    return state_;
  }

  State poll() override {
    if (state_ != Pending) return state_;
    const Lock lock(connection_.worker_);
    connection_.worker_.poll();
    return state_;
  }

  bool settle() override {
    if (wait() != Done) connection_.abort();
    return state_ == Done;
  }

  // The rest need a Lock.

  ucp_request_param_t parameters() {
    ucp_request_param_t how{};
    how.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    how.user_data = this;
    if (channel_ == kOutgoing) {
      how.cb.send = [](void*, ucs_status_t status, void* self) {
        static_cast<Posted*>(self)->end(status);
      };
    } else {
      how.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t*, void* self) {
        static_cast<Posted*>(self)->end(status);
      };
    }
    return how;
  }

  /// Takes what UCX returned. It may have called back already.
  void begin(void* started) {
    if (!UCS_PTR_IS_PTR(started)) return end(UCS_PTR_STATUS(started));
    if (state_ != Pending) return ucp_request_free(started);
    request_ = started;
    connection_.pending_.push_back(this);
    if (channel_ == kOutgoing) connection_.worker_.count_sends(1);
  }

  /// A receive that has not met its message ends at once. The rest end with the endpoint.
  void cancel() {
    if (request_ != nullptr && channel_ != kOutgoing) {
      ucp_request_cancel(connection_.worker_.get(), request_);
    }
  }

  void end(ucs_status_t status) {
    if (status != UCS_OK && status != UCS_ERR_CANCELED && connection_.error_.empty()) {
      connection_.error_ = LogCapture::explain(status);
    }
    Connection& connection = connection_;
    const int channel = channel_;
    void* request = std::exchange(request_, nullptr);
    if (request != nullptr) {
      ucp_request_free(request);  // That also ends its callbacks.
      std::erase(connection.pending_, this);
      if (channel == kOutgoing) connection.worker_.count_sends(-1);
    }
    state_ = status == UCS_OK ? Done : Broken;  // Its owner may destroy it from here on.
    if (request == nullptr) return;
    connection.worker_.notify();
    if (channel != kOutgoing && connection.on_receive_) connection.on_receive_(channel);
  }

 private:
  Connection& connection_;
  int channel_;
  void* request_ = nullptr;
  std::atomic<State> state_{Pending};
};

/// Waits for the endpoint, and then for the accepting end to say that it has accepted.
class Connection::Connecting final : public Request {
 public:
  explicit Connecting(Connection& connection) : connection_(connection) {}
  ~Connecting() override {
    if (!welcome_) connection_.abort();
  }

  State wait() override {
    if (!welcome_) connection_.worker_.wait([this] { return is_attached(); });
    return exchange_welcome() ? welcome_->wait() : Pending;
  }
  State poll() override { return exchange_welcome() ? welcome_->poll() : Pending; }
  bool settle() override { return exchange_welcome() && welcome_->settle(); }

 private:
  bool is_attached() const { return connection_.attached_ || connection_.shut_down_; }

  bool exchange_welcome() {
    if (welcome_) return true;
    {
      const Lock lock(connection_.worker_);
      connection_.worker_.poll();
      if (!is_attached()) return false;
    }
    welcome_ = connection_.id_ < connection_.peer_
                   ? connection_.receive(kWelcome, {&word_, 1})
                   : connection_.send(kWelcome, {&word_, 1}, Content::Other);
    return true;
  }

  Connection& connection_;
  std::byte word_{};
  std::unique_ptr<Request> welcome_;
};

Connection::Connection(std::shared_ptr<Transport> owner)
    : owner_(std::move(owner)), worker_(owner_->worker()) {
  const Lock lock(worker_);
  place_ = owner_->listen();
  id_ = owner_->add(*this);
}

Connection::~Connection() {
  const Lock lock(worker_);
  shut_down({});
  owner_->forget(id_);
  // UCX keeps the messages that nobody asked for until somebody does.
  ucp_tag_recv_info_t about{};
  while (auto* unread = ucp_tag_probe_nb(worker_.get(), tag_of(id_, 0), ~kChannelBits, 1, &about)) {
    const ucp_request_param_t how{};
    void* dropping = ucp_tag_msg_recv_nbx(worker_.get(), nullptr, 0, unread, &how);
    if (UCS_PTR_IS_PTR(dropping)) ucp_request_free(dropping);
  }
}

std::string Connection::address() const {
  return std::string(reinterpret_cast<const char*>(&id_), sizeof id_) + place_;
}

std::string Connection::describe(std::string_view address) const {
  return std::string(address.substr(sizeof id_));
}

std::unique_ptr<Request> Connection::connect(std::string_view peer) {
  reserve_.reset();
  const Lock lock(worker_);
  std::memcpy(&peer_, peer.data(), sizeof peer_);
  if (id_ < peer_ && !shut_down_) {
    const ucs_status_t status = owner_->connect_endpoint(*this, describe(peer), peer_);
    if (status != UCS_OK) shut_down(LogCapture::explain(status));
    worker_.notify();
  }
  return std::make_unique<Connecting>(*this);
}

bool Connection::attach(ucp_ep_h endpoint) {
  if (shut_down_ || std::exchange(attached_, true)) return false;
  endpoint_ = endpoint;
  owner_->stop_listening();
  worker_.notify();
  return true;
}

bool Connection::watch(const std::function<void(int)>& on_end) {
  const Lock lock(worker_);
  on_receive_ = on_end;
  return true;
}

std::unique_ptr<Request> Connection::send(int channel, std::span<const std::byte> bytes,
                                          Content /*content*/) {
  auto posted = std::make_unique<Posted>(*this, kOutgoing);
  const Lock lock(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(shut_down_ ? UCS_STATUS_PTR(UCS_ERR_CANCELED)
                           : ucp_tag_send_nbx(endpoint_, bytes.data(), bytes.size(),
                                              tag_of(peer_, channel), &how));
  return posted;
}

std::unique_ptr<Request> Connection::receive(int channel, std::span<std::byte> room) {
  auto posted = std::make_unique<Posted>(*this, channel);
  const Lock lock(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(ucp_tag_recv_nbx(worker_.get(), room.data(), room.size(), tag_of(id_, channel),
                                 ~ucp_tag_t{0}, &how));
  if (shut_down_) shut_down({});
  return posted;
}

std::unique_ptr<Request> Connection::flush() {
  auto posted = std::make_unique<Posted>(*this, kOutgoing);
  const Lock lock(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(shut_down_ ? UCS_STATUS_PTR(UCS_ERR_CANCELED) : ucp_ep_flush_nbx(endpoint_, &how));
  return posted;
}

void Connection::abort() {
  const Lock lock(worker_);
  shut_down({});
}

void Connection::shut_down(const std::string& error_text) {
  shut_down_ = true;
  if (error_.empty()) error_ = error_text;
  for (Posted* posted : std::vector(pending_)) posted->cancel();
  if (endpoint_ != nullptr) owner_->close_endpoint(std::exchange(endpoint_, nullptr));
  // UCX never ends a receive that has part of its message.
  while (!pending_.empty()) pending_.front()->end(UCS_ERR_CANCELED);
  worker_.notify();
}

std::string Connection::error_text() const {
  const Lock lock(worker_);
  return error_;
}

}  // namespace rankwise::transports::ucx
