#pragma once

// What a transport must provide. Those over Gloo and UCX are modules that are loaded on first use,
// and need nothing of rankwise but the headers of this folder.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>

namespace rankwise::transports {

/// A connect, a send or a receive in flight. Destroying one that has not finished aborts its
/// connection, after which its bytes are no longer touched. One thread uses it at a time.
class Request {
 public:
  enum State : std::uint8_t { Done, Pending, Broken };

  virtual ~Request() = default;

  /// Returns Pending after about 50 ms, or after Transport::wake, even if it has finished by then.
  virtual State wait() = 0;

  /// Makes progress without waiting, for a connect or on a watched connection. Call
  /// prepare_to_sleep() before sleeping.
  virtual State poll() { return Pending; }

  /// How many of its bytes have been transferred, if the transport is direct.
  virtual std::size_t moved() const { return 0; }

  /// Call it when nothing more can arrive. Returns whether it has finished, and aborts the
  /// connection if not.
  virtual bool settle() = 0;
};

/// With RANKWISE_ENCRYPT=0, a transport that can encrypt still does so for all but arrays.
enum class Content : std::uint8_t { Array, Other };

/// A connection has the channels from 0 up to this.
inline constexpr int kChannels = 3;

/// A connection to one peer. Any thread may use it, and it outlives its requests.
class Connection {
 public:
  virtual ~Connection() = default;

  /// What the peer needs for its connect().
  virtual std::string address() const = 0;
  /// Returns an address as text for people.
  virtual std::string describe(std::string_view address) const = 0;

  /// Both ends call it, and then poll the request.
  virtual std::unique_ptr<Request> connect(std::string_view peer) = 0;

  /// Returns whether its requests can be polled. If so, `on_end` runs whenever a receive that was
  /// pending ends, on any thread. If the transport is direct, that holds for sends too. It must not
  /// block, or call the transport.
  virtual bool watch(const std::function<void(int channel)>& /*on_end*/) { return false; }

  /// These do not block. On a channel, messages meet receives in order. A message must not be
  /// empty, or longer than its receive. A send is done when its bytes are no longer needed. A long
  /// message may hold up the other channels until its receive is posted.
  virtual std::unique_ptr<Request> send(int channel, std::span<const std::byte> bytes,
                                        Content content) = 0;
  virtual std::unique_ptr<Request> receive(int channel, std::span<std::byte> room) = 0;

  /// The request is done when the peer's process has all the finished sends, whatever its program
  /// is doing. Call it at most once.
  virtual std::unique_ptr<Request> flush() = 0;

  /// Closes the connection, and breaks the requests that have not finished.
  virtual void abort() = 0;

  /// Why it broke, or did not connect.
  virtual std::string error_text() const = 0;
};

/// A process's access to the network. Any thread may use it. It raises no signal.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Throws std::exception if it cannot.
  virtual std::unique_ptr<Connection> open() = 0;

  /// Ends the waits in progress.
  virtual void wake() = 0;

  /// Says that a thread which has been polling is about to sleep.
  virtual void prepare_to_sleep() {}

  /// From now on a waiter sleeps at once, since polling would use up a CPU quota.
  virtual void stop_polling() {}

  /// Whether a message should go straight between the callers' buffers, as one request of any size.
  virtual bool is_direct() const { return false; }

  /// What the library can use here, if there is a choice.
  virtual std::string describe() const { return {}; }
};

/// What a module gets from the library.
struct ModuleContext {
  const char* address;  ///< The local IP address to use.
  /// Starts a thread that blocks signals, or throws an error that names the limit in the way.
  std::thread (*start_thread)(const char* name, std::function<void()> body);
};

/// A module exports this as `rankwise_make_transport`. It runs on a thread of its own with signals
/// blocked, so the threads that it starts block them too.
using MakeTransport = void(const ModuleContext& context, std::shared_ptr<Transport>& made);

}  // namespace rankwise::transports
