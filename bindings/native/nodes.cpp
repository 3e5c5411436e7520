#include <rankwise/detail/agent.h>

#include "bind.h"
#include "completion_queue.h"
#include "errors.h"

namespace rankwise::python {
namespace {

using detail::Agent;
using detail::Block;
using detail::IncomingCall;
using detail::Node;

struct Link {
  detail::Link link;
};

/// pybind11 would try to copy a plain IncomingCall, which does not compile.
struct MovableRequest : IncomingCall {
  explicit MovableRequest(IncomingCall request) : IncomingCall(std::move(request)) {}
  MovableRequest(MovableRequest&&) = default;
};

struct Hold {
  std::shared_ptr<void> token;
};

/// Turns Python's buffers into messages. They stay alive while such a message is on its way, even
/// if its sender has timed out or was interrupted.
class BorrowedBuffers {
 public:
  BorrowedBuffers() = default;
  BorrowedBuffers(const BorrowedBuffers&) = delete;
  BorrowedBuffers& operator=(const BorrowedBuffers&) = delete;

  ~BorrowedBuffers() {
    const auto in_use = [users = std::weak_ptr(buffers_)] { return users.use_count() > 1; };
    if (in_use()) keep_while(std::move(buffers_), in_use);
    release_unused();
  }

  /// The parts must be contiguous.
  detail::Message to_message(const py::list& parts) {
    detail::Message message{{}, buffers_};
    for (const py::handle part : parts) {
      const auto& info = buffers_->emplace_back(py::reinterpret_borrow<py::buffer>(part).request());
      message.parts.emplace_back(static_cast<const char*>(info.ptr), info.size * info.itemsize);
    }
    return message;
  }

 private:
  using Buffers = std::vector<py::buffer_info>;

  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
};

py::list views_of(std::vector<Block> blocks) {
  py::list views;
  for (Block& block : blocks) views.append(py::memoryview(py::cast(std::move(block))));
  return views;
}

std::vector<detail::Call> call_each(Node& node,
                                    const std::vector<std::pair<Link, py::list>>& messages,
                                    std::string_view handler, Seconds timeout) {
  BorrowedBuffers buffers;
  std::vector<Node::Order> orders;
  orders.reserve(messages.size());
  for (const auto& [to, parts] : messages) orders.push_back({to.link, buffers.to_message(parts)});
  const WithoutGil released;
  return node.call(orders, handler, timeout);
}

void reply(Node& node, const MovableRequest& request, const py::list& parts, bool raised) {
  BorrowedBuffers buffers;
  detail::Message message = buffers.to_message(parts);
  const WithoutGil released;
  node.reply(request, std::move(message), raised);
}

detail::Call call_worker(Agent& agent, int rank, std::string_view handler, const py::list& parts,
                         Timeout timeout) {
  BorrowedBuffers buffers;
  detail::Message message = buffers.to_message(parts);
  const WithoutGil released;
  return agent.call(rank, handler, std::move(message), timeout);
}

std::vector<py::bytes> as_bytes(const std::vector<std::string>& strings) {
  return {strings.begin(), strings.end()};
}

void bind_messages(py::module_& module) {
  py::class_<Block>(module, "Block", py::buffer_protocol()).def_buffer([](const Block& block) {
    return py::buffer_info(reinterpret_cast<std::uint8_t*>(block.data()), block.size());
  });
  const py::class_<Link> link(module, "Link");
  py::class_<Hold>(module, "Hold").def("release", [](Hold& hold) { hold.token.reset(); });

  py::class_<detail::Call>(module, "RemoteCall")
      .def("wait", &detail::Call::wait, Unlocked())
      .def("succeeded", &detail::Call::succeeded)
      .def("take",
           [](const detail::Call& call) {
             detail::Reply reply = call.take();
             return std::pair(reply.raised, views_of(std::move(reply.parts)));
           })
      .def("when_done", [](const detail::Call& call, CompletionQueue& queue, py::object callback) {
        call.when_done(queue.pusher_of(std::move(callback)));
      });

  py::class_<MovableRequest>(module, "IncomingCall")
      .def_property_readonly("link",
                             [](const MovableRequest& request) { return Link{request.link}; })
      .def_readonly("link_number", &IncomingCall::link_number)
      .def_property_readonly("ended",
                             [](const MovableRequest& request) -> py::object {
                               return request.ended ? decode_text(*request.ended) : py::none();
                             })
      .def_property_readonly(
          "handler", [](const MovableRequest& request) { return decode_text(request.handler); })
      .def_readonly("abandoned", &IncomingCall::abandoned)
      .def_readonly("last_taker", &IncomingCall::last_taker)
      .def("take",
           [](MovableRequest& request) { return views_of(std::exchange(request.parts, {})); });
}

}  // namespace

void bind_nodes(py::module_& module) {
  bind_messages(module);
  module.attr("MAX_MESSAGE_BYTES") = rpc::Options().max_message_bytes;
  module.attr("RPC_THREADS") = rpc::Options().threads;

  py::class_<Node, std::unique_ptr<Node, DeleteWithoutGil>>(module, "Node")
      .def(py::init([](const std::string& token, std::size_t limit, bool reports_ends) {
        return new Node({token, limit, std::numeric_limits<int>::max(), reports_ends, true});
      }))
      .def("listen", &Node::listen, Unlocked())
      .def("refusals", &Node::refusals, Unlocked())
      .def(
          "connect",
          [](Node& node, const std::string& host, int port, const std::string& name,
             Seconds timeout) {
            return Link{node.connect(host, port, name, std::nullopt, timeout)};
          },
          Unlocked())
      .def("call", call_each)
      .def(
          "wait_for_room",
          [](Node& node, const std::vector<Link>& handles) {
            std::vector<detail::Link> links;
            links.reserve(handles.size());
            for (const Link& handle : handles) links.push_back(handle.link);
            node.wait_for_room(links);
          },
          Unlocked())
      .def(
          "take", [](Node& node) { return std::optional<MovableRequest>(node.take()); }, Unlocked())
      .def("reply", reply)
      .def("hold", [](Node& node) { return Hold{node.hold()}; })
      .def("serves_here", &Node::serves_here)
      .def("abandon_calls", &Node::abandon_calls, Unlocked())
      .def("close", &Node::close, Unlocked());

  py::class_<Agent, std::unique_ptr<Agent, DeleteWithoutGil>>(module, "Agent")
      .def(py::init([](const std::string& name, const Group& group, Timeout timeout, int threads,
                       std::size_t limit, const std::string& note) {
        const WithoutGil released;
        return new Agent(name, {group, timeout, threads, limit}, note);
      }))
      .def("names", [](const Agent& agent) { return as_bytes(agent.names()); })
      .def("notes", [](const Agent& agent) { return as_bytes(agent.notes()); })
      .def("node", &Agent::node, py::return_value_policy::reference_internal)
      .def("rank_of", &Agent::rank_of)
      .def("call", call_worker)
      .def("sync", &Agent::sync, Unlocked())
      .def("close", &Agent::close, Unlocked());
}

}  // namespace rankwise::python
