// The Node, which is a handle.

#include "rankwise/detail/node.h"

#include "rpc/call_table.h"

namespace rankwise::detail {
namespace {

rpc::Exchange& ours(const std::shared_ptr<rpc::Exchange>& exchange) {
  exchange->origin().require_same_process("RPC worker or Session");
  return *exchange;
}

}  // namespace

Node::Node(const NodeOptions& options) : exchange_(make_fork_safe<rpc::Exchange>(options)) {}

Node::~Node() { close("it was closed"); }

int Node::listen(const std::string& host, int port) {
  return ours(exchange_).switchboard().listen(net::Endpoint::checked(host, port));
}

Link Node::connect(const std::string& host, int port, const std::string& name,
                   std::optional<int> rank, Seconds timeout) {
  return ours(exchange_).switchboard().connect(net::Endpoint::checked(host, port), name,
                                               rank ? std::vector{*rank} : std::vector<int>{},
                                               Deadline(checked_timeout(timeout)));
}

std::vector<Call> Node::call(const std::vector<Order>& orders, std::string_view handler,
                             Seconds timeout) {
  return ours(exchange_).call(orders, handler, timeout);
}

void Node::wait_for_room(const std::vector<Link>& links) { ours(exchange_).wait_for_room(links); }

std::optional<Request> Node::take() { return ours(exchange_).take(); }

void Node::reply(const Request& request, Message message, bool raised) {
  ours(exchange_).reply(request, std::move(message), raised);
}

std::shared_ptr<void> Node::hold() {
  ours(exchange_).count(1);
  return {nullptr, [exchange = exchange_](void*) {
            if (!exchange->origin().forked()) exchange->count(-1);
          }};
}

std::optional<std::uint64_t> Node::wait_until_idle(Seconds timeout) {
  return ours(exchange_).wait_until_idle(Deadline(timeout));
}

bool Node::serves_here() const { return exchange_->serves_here(); }

void Node::abandon_calls(std::string_view handler, const std::string& reason) {
  ours(exchange_).abandon_calls(handler, reason);
}

void Node::close(const std::string& reason) {
  if (!exchange_->origin().forked()) exchange_->close(reason);
}

}  // namespace rankwise::detail
