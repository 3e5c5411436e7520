// A Node is a handle to a CallTable.

#include "rankwise/detail/node.h"

#include "rpc/call_table.h"

namespace rankwise::detail {
namespace {

rpc::CallTable& ours(const std::shared_ptr<rpc::CallTable>& exchange) {
  exchange->fork_guard().require_same_process("RPC worker or Session");
  return *exchange;
}

}  // namespace

Node::Node(const NodeOptions& options) : calls_(make_fork_safe<rpc::CallTable>(options)) {}

Node::~Node() { close("it was closed"); }

int Node::listen(const std::string& host, int port) {
  return ours(calls_).connections().listen(net::Endpoint::checked(host, port));
}

std::string Node::refusals() { return ours(calls_).connections().refusals(); }

Link Node::connect(const std::string& host, int port, const std::string& name,
                   std::optional<int> rank, Seconds timeout) {
  return ours(calls_).connections().connect(net::Endpoint::checked(host, port), name,
                                            rank ? std::vector{*rank} : std::vector<int>{},
                                            Deadline(checked_timeout(timeout)));
}

std::vector<Call> Node::call(const std::vector<Order>& orders, std::string_view handler,
                             Seconds timeout) {
  return ours(calls_).call(orders, handler, timeout);
}

void Node::wait_for_room(const std::vector<Link>& links) { ours(calls_).wait_for_room(links); }

std::optional<IncomingCall> Node::take() { return ours(calls_).take(); }

void Node::reply(const IncomingCall& request, Message message, bool raised) {
  ours(calls_).reply(request, std::move(message), raised);
}

std::shared_ptr<void> Node::hold() {
  ours(calls_).count(1);
  return {nullptr, [exchange = calls_](void*) {
            if (!exchange->fork_guard().forked()) exchange->count(-1);
          }};
}

std::optional<std::uint64_t> Node::wait_until_idle(Seconds timeout) {
  return ours(calls_).wait_until_idle(Deadline(timeout));
}

bool Node::serves_here() const { return calls_->serves_here(); }

void Node::abandon_calls(std::string_view handler, const std::string& reason) {
  ours(calls_).abandon_calls(handler, reason);
}

void Node::close(const std::string& reason) {
  if (!calls_->fork_guard().forked()) calls_->close(reason);
}

}  // namespace rankwise::detail
