#pragma once

// What a network library must provide. Each lives in a module that is loaded on first use, and
// needs nothing of rankwise but the headers of this folder.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace rankwise::transports {

/// A send or a receive in flight. Destroying one that has not finished cuts its wire; after that
/// its bytes are no longer touched. One thread uses it at a time.
class Request {
 public:
  enum State : std::uint8_t { Done, Pending, Broken };

  virtual ~Request() = default;

  /// Returns Pending after about 50 ms, or after Transport::wake, even if it has finished by then.
  virtual State wait() = 0;

  /// On a watched wire: moves what can move without waiting. Call Transport::prepare_to_sleep
  /// before sleeping.
  virtual State poll() { return Pending; }

  /// For when nothing more can arrive: returns whether it has finished, and cuts the wire if not.
  virtual bool settle() = 0;
};

/// A connection to one peer. Any thread may use it, and it outlives its requests.
class Connection {
 public:
  virtual ~Connection() = default;

  /// What the peer needs for its connect().
  virtual std::string address() const = 0;
  /// An address in words.
  virtual std::string describe(std::string_view address) const = 0;

  /// Both ends call it. It may block until they have, or until abort(). Returns whether it worked.
  virtual bool connect(std::string_view peer) = 0;

  /// Returns whether its requests can be polled. If so, `on_receive` runs whenever a receive that
  /// was pending ends, on any thread. It must not block, or call the transport.
  virtual bool watch(const std::function<void(int channel)>& /*on_receive*/) { return false; }

  /// These do not block. On a channel, messages meet receives in order. A message must not be
  /// empty, or longer than its receive. A send is done when its bytes are no longer needed.
  virtual std::unique_ptr<Request> send(int channel, std::span<const std::byte> bytes) = 0;
  virtual std::unique_ptr<Request> receive(int channel, std::span<std::byte> room) = 0;

  /// Done when the peer's process has all the sends that were done, whatever the peer's program is
  /// doing. Call it at most once.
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

  /// What the library can use here, if there is a choice.
  virtual std::string describe() const { return {}; }
};

/// A module exports this as `rankwise_make_transport`. It runs with signals blocked, so the threads
/// that it starts block them too. `address` is the local IP address to use.
using MakeTransport = void(const char* address, std::shared_ptr<Transport>& made);

}  // namespace rankwise::transports
