#include "transports/ucx/connection.h"

#include <atomic>
#include <cstring>
#include <utility>

namespace rankwise::backends::ucx {
namespace {

using transport::Request;
using Visit = Worker::Visit;

constexpr ucp_tag_t kChannels = 0xff;
constexpr int kWelcome = 0xff;  ///< On this one, the end that was called says that it has answered.
constexpr int kOutgoing = -1;

ucp_tag_t tag_of(std::uint64_t wire, int channel) { return wire << 8 | channel; }

}  // namespace

class Wire::Posted final : public Request {
 public:
  /// `channel` is that of a receive, or kOutgoing.
  Posted(Wire& wire, int channel) : wire_(wire), channel_(channel) {}
  ~Posted() override {
    if (state_ != Done) wire_.cut();
  }

  State wait() override {
    if (state_ == Pending) wire_.worker_.wait([this] { return state_ != Pending; });
    return state_;
  }

  State poll() override {
    if (state_ != Pending) return state_;
    const Visit visit(wire_.worker_);
    wire_.worker_.poll();
    return state_;
  }

  bool settle() override {
    if (wait() != Done) wire_.cut();
    return state_ == Done;
  }

  // The rest need a Visit.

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
    wire_.pending_.push_back(this);
    if (channel_ == kOutgoing) wire_.worker_.count_sends(1);
  }

  /// A receive that has not met its message ends at once. The rest end with the endpoint.
  void cancel() {
    if (request_ != nullptr && channel_ != kOutgoing) {
      ucp_request_cancel(wire_.worker_.get(), request_);
    }
  }

  void end(ucs_status_t status) {
    if (status != UCS_OK && status != UCS_ERR_CANCELED && wire_.trouble_.empty()) {
      wire_.trouble_ = Hush::explain(status);
    }
    Wire& wire = wire_;
    const int channel = channel_;
    void* request = std::exchange(request_, nullptr);
    if (request != nullptr) {
      ucp_request_free(request);  // That also ends its callbacks.
      std::erase(wire.pending_, this);
      if (channel == kOutgoing) wire.worker_.count_sends(-1);
    }
    state_ = status == UCS_OK ? Done : Broken;  // Its owner may destroy it from here on.
    if (request == nullptr) return;
    wire.worker_.announce();
    if (channel != kOutgoing && wire.news_) wire.news_(channel);
  }

 private:
  Wire& wire_;
  int channel_;
  void* request_ = nullptr;
  std::atomic<State> state_{Pending};
};

Wire::Wire(std::shared_ptr<Transport> owner) : owner_(std::move(owner)), worker_(owner_->worker()) {
  const Visit visit(worker_);
  place_ = owner_->listen();
  id_ = owner_->enrol(*this);
}

Wire::~Wire() {
  const Visit visit(worker_);
  sever({});
  owner_->forget(id_);
  // UCX keeps the messages that nobody asked for until somebody does.
  ucp_tag_recv_info_t about{};
  while (auto* unread = ucp_tag_probe_nb(worker_.get(), tag_of(id_, 0), ~kChannels, 1, &about)) {
    const ucp_request_param_t how{};
    void* dropping = ucp_tag_msg_recv_nbx(worker_.get(), nullptr, 0, unread, &how);
    if (UCS_PTR_IS_PTR(dropping)) ucp_request_free(dropping);
  }
}

std::string Wire::address() const {
  return std::string(reinterpret_cast<const char*>(&id_), sizeof id_) + place_;
}

std::string Wire::describe(std::string_view address) const {
  return std::string(address.substr(sizeof id_));
}

bool Wire::connect(std::string_view peer) {
  reserve_.reset();
  {
    const Visit visit(worker_);
    std::memcpy(&peer_, peer.data(), sizeof peer_);
    if (id_ < peer_ && !severed_) {
      const ucs_status_t status = owner_->call(*this, describe(peer), peer_);
      if (status != UCS_OK) sever(Hush::explain(status));
      worker_.announce();
    }
  }
  for (bool over = false; !over;) worker_.wait([&] { return over = attached_ || severed_; });
  std::byte word{};
  const auto welcome = id_ < peer_ ? receive(kWelcome, {&word, 1}) : send(kWelcome, {&word, 1});
  while (welcome->wait() == Request::Pending) {
  }
  return welcome->wait() == Request::Done;
}

bool Wire::attach(ucp_ep_h endpoint) {
  if (severed_ || std::exchange(attached_, true)) return false;
  endpoint_ = endpoint;
  owner_->stop_listening();
  worker_.announce();
  return true;
}

bool Wire::watch(const std::function<void(int)>& news) {
  const Visit visit(worker_);
  news_ = news;
  return true;
}

std::unique_ptr<Request> Wire::send(int channel, std::span<const std::byte> bytes) {
  auto posted = std::make_unique<Posted>(*this, kOutgoing);
  const Visit visit(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(severed_ ? UCS_STATUS_PTR(UCS_ERR_CANCELED)
                         : ucp_tag_send_nbx(endpoint_, bytes.data(), bytes.size(),
                                            tag_of(peer_, channel), &how));
  return posted;
}

std::unique_ptr<Request> Wire::receive(int channel, std::span<std::byte> room) {
  auto posted = std::make_unique<Posted>(*this, channel);
  const Visit visit(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(ucp_tag_recv_nbx(worker_.get(), room.data(), room.size(), tag_of(id_, channel),
                                 ~ucp_tag_t{0}, &how));
  if (severed_) sever({});
  return posted;
}

std::unique_ptr<Request> Wire::flush() {
  auto posted = std::make_unique<Posted>(*this, kOutgoing);
  const Visit visit(worker_);
  const ucp_request_param_t how = posted->parameters();
  posted->begin(severed_ ? UCS_STATUS_PTR(UCS_ERR_CANCELED) : ucp_ep_flush_nbx(endpoint_, &how));
  return posted;
}

void Wire::cut() {
  const Visit visit(worker_);
  sever({});
}

void Wire::sever(const std::string& trouble) {
  severed_ = true;
  if (trouble_.empty()) trouble_ = trouble;
  for (Posted* posted : std::vector(pending_)) posted->cancel();
  if (endpoint_ != nullptr) owner_->hang_up(std::exchange(endpoint_, nullptr));
  // UCX never ends a receive that has part of its message.
  while (!pending_.empty()) pending_.front()->end(UCS_ERR_CANCELED);
  worker_.announce();
}

std::string Wire::trouble() const {
  const Visit visit(worker_);
  return trouble_;
}

}  // namespace rankwise::backends::ucx
