#pragma once

#include <gloo/transport/tcp/device.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>

namespace rankwise::transports::gloo {

/// Gloo's TCP device, whose thread runs our event loop in place of Gloo's. That one ends the
/// process when a handler throws, and spins while another thread holds a connection's lock, which
/// lasts a whole time slice if it has taken that thread's core.
class Device final : private ::gloo::transport::tcp::Handler {
 public:
  /// These run on the loop's thread.
  struct Events {
    std::function<void()> tick;  ///< About every 50 ms.
    /// Gloo has met something that it cannot handle, and does not say on which connection.
    std::function<void(const char* what)> fault;
  };

  /// Hold one around a call that takes a connection's lock. The loop then waits for its end, though
  /// briefly, since a call that closes a connection waits for the loop's next turn.
  class CallGuard {
   public:
    explicit CallGuard(Device& device) : device_(device) { ++device_.callers_; }
    ~CallGuard();
    CallGuard(const CallGuard&) = delete;
    CallGuard& operator=(const CallGuard&) = delete;

   private:
    Device& device_;
  };

  /// Opening or closing a connection waits for the loop's next turn, which takes 10 ms when it is
  /// idle. While a BusyPollGuard exists, the loop keeps turning.
  class BusyPollGuard {
   public:
    explicit BusyPollGuard(Device& device);
    ~BusyPollGuard() { --device_.busy_pollers_; }
    BusyPollGuard(const BusyPollGuard&) = delete;
    BusyPollGuard& operator=(const BusyPollGuard&) = delete;

   private:
    Device& device_;
  };

  Device(const char* address, Events events);
  /// The contexts must be gone.
  ~Device() override;

  /// A context for one peer, whose rank in it is 1. Gloo closes only whole contexts.
  std::shared_ptr<::gloo::transport::Context> make_context() {
    return device_->createContext(0, 2);
  }

 private:
  void handleEvents(int events) override;
  void serve();
  void await_callers();
  void dispatch(const epoll_event& event) const;

  Events events_;
  std::shared_ptr<::gloo::transport::Device> device_;
  ::gloo::transport::tcp::Loop& loop_;
  int wakeup_fd_;
  std::promise<void> took_over_;
  bool serving_ = false;
  std::atomic<int> busy_pollers_{0};
  std::atomic<int> callers_{0};
  std::mutex mutex_;
  std::condition_variable calls_ended_;
};

}  // namespace rankwise::transports::gloo
