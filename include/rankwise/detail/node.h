#pragma once

// Calls over bytes between processes, under RPC and Session. Not API.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/detail/block.h"
#include "rankwise/runtime.h"

namespace rankwise::rpc {
class CallTable;
struct LinkState;
struct CallState;
}  // namespace rankwise::rpc

namespace rankwise::detail {

/// A connection that has proved the token. Either end may call the other.
using Link = std::shared_ptr<rpc::LinkState>;

/// A small message is copied. A large one is sent from where it lies, and keeps `owner` until then.
struct Message {
  std::vector<std::string_view> parts;
  std::shared_ptr<const void> owner{};
};

struct Reply {
  bool raised = false;  ///< The first part is then the error's text.
  std::vector<Block> parts{};
};

class RANKWISE_API Call {
 public:
  explicit Call(std::shared_ptr<rpc::CallState> state) : state_(std::move(state)) {}

  /// Returns whether it has finished within `timeout`, by a reply or a failure.
  bool wait(std::optional<Seconds> timeout = std::nullopt) const;
  /// Whether it has finished with a reply that is no error.
  bool succeeded() const;
  /// Once, after it has finished. Throws PeerLostError, TimeoutError or AbortedError.
  Reply take() const;
  /// Runs `callback` once it has finished, on any thread. There is one, and it must not block.
  void when_done(std::function<void()> callback) const;

 private:
  std::shared_ptr<rpc::CallState> state_;
};

/// A call to serve, or the news that a link has ended.
struct IncomingCall {
  Link link;
  std::uint64_t link_number = 0;
  std::optional<std::string> ended{};  ///< A clause such as "its connection closed".
  std::uint64_t id = 0;
  int depth = 0;  ///< The number of handlers that it was made under.
  std::string handler{};
  std::vector<Block> parts{};
  /// The caller stopped waiting while the parts were being sent, and may have changed their memory.
  bool abandoned = false;
  bool last_taker = false;  ///< No thread is left waiting in take().
};

struct NodeOptions {
  std::string token;  ///< If it is empty: RANKWISE_TOKEN, or the key file.
  std::size_t max_message_bytes = 0;
  /// For each depth, the requests that may be taken and not yet answered.
  int most_running = 0;
  bool reports_ends = false;
  /// Its calls are never nested, so they are served in order, and call() never waits for room.
  bool in_order = false;
};

/// Any thread may use it. It runs no handler itself: its owner's threads take requests.
class RANKWISE_API Node {
 public:
  struct Order {
    Link link;
    Message message;
  };

  explicit Node(const NodeOptions& options);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Once. Returns the port.
  int listen(const std::string& host, int port);
  /// Returns a text that names the callers which came with a different token, if any.
  std::string refusals();

  /// One attempt. Throws PeerLostError if nothing answers, and RendezvousError if it refuses us.
  /// Errors call the other end `name`, and blame `rank` if there is one.
  Link connect(const std::string& host, int port, const std::string& name, std::optional<int> rank,
               Seconds timeout);

  /// Starts all the calls or none. It waits while a link has too many unanswered, and then until
  /// the messages have left their memory. `timeout` covers those waits and the replies.
  std::vector<Call> call(const std::vector<Order>& orders, std::string_view handler,
                         Seconds timeout);

  /// Waits while one of the links has too many calls unanswered.
  void wait_for_room(const std::vector<Link>& links);

  /// Waits for a request, which must be answered. Calls that this thread makes are then nested in
  /// it. Returns nothing after close(), or when enough other threads are waiting.
  std::optional<IncomingCall> take();
  /// Waits until the reply has left its memory. One over the limit throws, and answers nothing.
  void reply(const IncomingCall& request, Message message, bool raised);

  /// Keeps the node from being idle, for as long as the result lives.
  std::shared_ptr<void> hold();
  /// Waits until no call of its own or to it is unfinished. Returns the number that there have
  /// been.
  std::optional<std::uint64_t> wait_until_idle(Seconds timeout);
  /// Whether this thread has taken requests from it.
  bool serves_here() const;

  /// Ends the unfinished calls to that handler with AbortedError, here only.
  void abandon_calls(std::string_view handler, const std::string& reason);
  /// Ends all calls likewise, the links, and the waits in take().
  void close(const std::string& reason);

 private:
  std::shared_ptr<rpc::CallTable> calls_;
};

}  // namespace rankwise::detail
