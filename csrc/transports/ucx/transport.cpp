#include "transports/ucx/transport.h"

#include <netdb.h>

#include <cstring>
#include <random>
#include <utility>

#include "transports/ucx/connection.h"

namespace rankwise::transports::ucx {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kHelloMessage = 0;
constexpr std::string_view kPort = " port ";

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Resolved resolve(const std::string& address, const std::string& port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const bool good = getaddrinfo(address.c_str(), port.c_str(), &hints, &found) == 0;
  return {good ? found : nullptr, freeaddrinfo};
}

}  // namespace

Transport::Transport(const std::string& address)
    : access_(choose_access(address)),
      context_(make_context(access_)),
      worker_(context_.get(), [this] { run_deferred(); }) {
  const Worker::Lock lock(worker_);
  ucp_am_handler_param_t hello{};
  hello.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                     UCP_AM_HANDLER_PARAM_FIELD_ARG;
  hello.id = kHelloMessage;
  hello.arg = this;
  hello.cb = [](void* self, const void* header, std::size_t size, void*, std::size_t,
                const ucp_am_recv_param_t* from) {
    std::uint64_t id = 0;
    if (size == sizeof id && (from->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0) {
      std::memcpy(&id, header, size);
      static_cast<Transport*>(self)->accept(from->reply_ep, id);
    }
    return UCS_OK;
  };
  LogCapture::check(ucp_worker_set_am_recv_handler(worker_.get(), &hello));
}

Transport::~Transport() {
  worker_.stop();
  const LogCapture capture;
  // A call that has half arrived outlasts the listener, and would use it until the worker ends.
  last_pause_.emplace();
  ucp_worker_progress(worker_.get());
  while (!endpoints_.empty()) close_endpoint(endpoints_.begin()->first);
  if (listener_ != nullptr) ucp_listener_destroy(listener_);
}

void Transport::make_listener() {
  const Resolved here = resolve(access_.address, "0");
  ucp_listener_params_t params{};
  params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
  params.sockaddr = {here->ai_addr, here->ai_addrlen};
  params.conn_handler.arg = this;
  params.conn_handler.cb = [](ucp_conn_request_h request, void* self) {
    ucp_ep_params_t accepting{};
    accepting.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
    accepting.conn_request = request;
    ucp_ep_h made = nullptr;
    // If this fails, it is the calling end that hears of it.
    static_cast<Transport*>(self)->make_endpoint(accepting, made);
  };
  LogCapture::check(ucp_listener_create(worker_.get(), &params, &listener_));
}

std::string Transport::listen() {
  if (listener_ == nullptr) make_listener();
  ++listening_for_;
  ucp_listener_attr_t bound{};
  bound.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR;
  ucp_listener_query(listener_, &bound);
  // The port lies at the same offset in both families.
  const int port = ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);
  return access_.address + std::string(kPort) + std::to_string(port);
}

std::unique_ptr<transports::Connection> Transport::open() {
  return std::make_unique<Connection>(shared_from_this());
}

std::string Transport::describe() const {
  const LogCapture capture;
  std::map<std::string, std::string> devices;
  for (const Resource& each : find_resources()) {
    std::string& names = devices[each.transport];
    if (each.networked) names += (names.empty() ? "" : ", ") + each.device;
  }
  std::string text = std::string("UCX ") + ucp_get_version_string() + " has";
  for (const auto& [name, names] : devices) {
    text += " " + name + (names.empty() ? "," : " (" + names + "),");
  }
  text.pop_back();
  return text;
}

std::uint64_t Transport::add(Connection& connection) {
  std::random_device random;
  for (;;) {
    const std::uint64_t id = std::uniform_int_distribution<std::uint64_t>()(random) >> 8;
    if (connections_.emplace(id, &connection).second) return id;
  }
}

ucs_status_t Transport::make_endpoint(ucp_ep_params_t params, ucp_ep_h& made) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h endpoint, ucs_status_t status) {
    static_cast<Transport*>(self)->fail(endpoint, LogCapture::explain(status));
  };
  const ucs_status_t status = ucp_ep_create(worker_.get(), &params, &made);
  if (status == UCS_OK) endpoints_[made] = {};
  return status;
}

ucs_status_t Transport::connect_endpoint(Connection& connection, const std::string& place,
                                         const std::uint64_t& id) {
  const std::size_t gap = place.find(kPort);
  const Resolved there = resolve(place.substr(0, gap), place.substr(gap + kPort.size()));
  if (!there) return UCS_ERR_INVALID_ADDR;
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
  params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
  params.sockaddr = {there->ai_addr, there->ai_addrlen};
  ucp_ep_h made = nullptr;
  if (const ucs_status_t status = make_endpoint(params, made); status != UCS_OK) return status;
  endpoints_[made].connection = &connection;
  connection.attach(made);

  ucp_request_param_t how{};
  how.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  how.flags = UCP_AM_SEND_FLAG_REPLY;
  void* sending = ucp_am_send_nbx(made, kHelloMessage, &id, sizeof id, nullptr, 0, &how);
  if (UCS_PTR_IS_PTR(sending)) ucp_request_free(sending);
  return UCS_PTR_IS_ERR(sending) ? UCS_PTR_STATUS(sending) : UCS_OK;
}

void Transport::accept(ucp_ep_h endpoint, std::uint64_t id) {
  const auto state = endpoints_.find(endpoint);
  if (state == endpoints_.end() || state->second.connection != nullptr) return;
  const auto wanted = connections_.find(id);
  if (wanted == connections_.end() || !wanted->second->attach(endpoint)) return fail(endpoint, {});
  state->second.connection = wanted->second;
}

void Transport::fail(ucp_ep_h endpoint, std::string error_text) {
  const auto state = endpoints_.find(endpoint);
  if (state == endpoints_.end()) return;
  state->second.error_text = std::move(error_text);
  failed_.push_back(endpoint);
}

void Transport::drain() {
  constexpr int kMostSteps = 100;  // Other wires may never fall quiet.
  for (int steps = 0; steps < kMostSteps && ucp_worker_progress(worker_.get()) > 0; ++steps) {
  }
}

void Transport::run_deferred() {
  if (listening_for_ == 0 && listener_ != nullptr) {
    const AsyncThreadPause pause;
    ucp_worker_progress(worker_.get());
    ucp_listener_destroy(std::exchange(listener_, nullptr));
  }
  while (!failed_.empty()) {
    // What the peer had delivered before it hung up may still be in a device's queue.
    drain();
    const EndpointState state = endpoints_.at(failed_.back());
    state.connection != nullptr ? state.connection->shut_down(state.error_text)
                                : close_endpoint(failed_.back());
  }
}

void Transport::close_endpoint(ucp_ep_h endpoint) {
  endpoints_.erase(endpoint);
  std::erase(failed_, endpoint);
  std::optional<AsyncThreadPause> pause;
  if (!last_pause_) pause.emplace();
  ucp_worker_progress(worker_.get());  // For the events that UCX's thread has left to the worker.
  ucp_request_param_t how{};
  how.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  how.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* closing = ucp_ep_close_nbx(endpoint, &how);
  // A forced close needs nothing of the peer.
  const auto end = std::chrono::steady_clock::now() + 5s;
  const auto closed = [&] {
    return !UCS_PTR_IS_PTR(closing) || ucp_request_check_status(closing) != UCS_INPROGRESS;
  };
  while (!closed() && std::chrono::steady_clock::now() < end) ucp_worker_progress(worker_.get());
  drain();
  if (UCS_PTR_IS_PTR(closing)) ucp_request_free(closing);
}

}  // namespace rankwise::transports::ucx
