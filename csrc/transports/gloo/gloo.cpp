// The transport over Gloo's TCP pairs and unbound buffers.
//
// Gloo cannot poll, and any timeout closes the whole context. So every wait is in effect endless,
// and is ended by abortWait*, which leaves the operation posted.

#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <netdb.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <future>
#include <mutex>
#include <vector>

#include "transports/interface/transport.h"

namespace rankwise::transports::gloo {
namespace {

using namespace std::chrono_literals;
using ::gloo::transport::UnboundBuffer;
using transports::Request;

constexpr std::chrono::milliseconds kEndless = 24h;
constexpr std::chrono::milliseconds kSlice = 50ms;
constexpr int kPeer = 1;
constexpr std::uint64_t kFlushSlot = ~std::uint64_t{0};

/// From May 2023 on, the pairs of a device share one listener, and the device says which end dials.
/// That listener still completes a pair that was closed or freed while it connected, and crashes.
template <class Device = ::gloo::transport::tcp::Device>
constexpr bool kCanAbortConnect = !requires {
  &Device::isInitiator;
};

/// Gloo writes to its sockets on the caller's thread, without MSG_NOSIGNAL.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    sigset_t before;
    pthread_sigmask(SIG_BLOCK, &pipe_, &before);
    was_blocked_ = sigismember(&before, SIGPIPE) == 1;
  }
  ~NoSigpipe() {
    if (was_blocked_) return;
    const timespec now{};
    sigtimedwait(&pipe_, nullptr, &now);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }
  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;

 private:
  sigset_t pipe_;
  bool was_blocked_;
};

/// Gloo writes "[file:line] action [address]:port: reason", with the bytes of the port swapped.
std::string reason_in(std::string text) {
  if (const std::size_t end = text.find("] "); text.starts_with('[') && end != text.npos) {
    text.erase(0, end + 2);
  }
  const std::size_t address = text.find(" [");
  const std::size_t port = text.find("]:", address);
  if (port != text.npos) text.erase(address, text.find(':', port + 2) - address);
  return text;
}

/// One send or receive on a buffer of its own.
struct Operation {
  std::unique_ptr<UnboundBuffer> buffer;
  bool sends;

  bool wait(std::chrono::milliseconds limit) const {
    return sends ? buffer->waitSend(limit) : buffer->waitRecv(limit);
  }
  void interrupt() const { sends ? buffer->abortWaitSend() : buffer->abortWaitRecv(); }
};

class Transport final : public transports::Transport,
                        public std::enable_shared_from_this<Transport> {
 public:
  /// While it exists, wake() interrupts the operation.
  class Waiting {
   public:
    Waiting(Transport& owner, const Operation& operation) : owner_(owner), operation_(operation) {
      const std::lock_guard lock(owner_.mutex_);
      owner_.waiting_.push_back(&operation_);
    }
    ~Waiting() {
      const std::lock_guard lock(owner_.mutex_);
      std::erase(owner_.waiting_, &operation_);
    }

   private:
    Transport& owner_;
    const Operation& operation_;
  };

  explicit Transport(const ModuleContext& context)
      : start_thread(context.start_thread), device_(make_device(context.address)) {
    timer_ = start_thread("rankwise-gloo", [this] { end_long_waits(); });
  }

  ~Transport() override {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    stopped_.notify_one();
    timer_.join();
  }

  /// Returns a context for one peer, whose rank in it is 1. Gloo closes only whole contexts.
  std::shared_ptr<::gloo::transport::Context> make_context() {
    return device_->createContext(0, 2);
  }

  std::unique_ptr<transports::Connection> open() override;

  void wake() override {
    const std::lock_guard lock(mutex_);
    interrupt_all();
  }

  const decltype(ModuleContext::start_thread) start_thread;

 private:
  /// Gloo's thread spins while another holds a connection's lock. If it had preempted that thread,
  /// it would do so for a whole time slice. A batch thread preempts none, and it inherits that
  /// policy.
  static std::shared_ptr<::gloo::transport::Device> make_device(const char* address) {
    const sched_param priority{};
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);
    return ::gloo::transport::tcp::CreateDevice(address);
  }

  void interrupt_all() {
    for (const Operation* operation : waiting_) operation->interrupt();
  }

  void end_long_waits() {
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, kSlice, [this] { return stopping_; })) interrupt_all();
  }

  std::mutex mutex_;
  std::vector<const Operation*> waiting_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::shared_ptr<::gloo::transport::Device> device_;
  std::thread timer_;
};

class Connection final : public transports::Connection {
 public:
  explicit Connection(std::shared_ptr<Transport> owner)
      : owner_(std::move(owner)), context_(owner_->make_context()) {
    context_->setTimeout(kEndless);
    const std::vector<char> bytes = context_->createPair(kPeer)->address().bytes();
    address_.assign(bytes.begin(), bytes.end());
  }
  ~Connection() override { abort(); }

  std::string address() const override { return address_; }

  std::string describe(std::string_view address) const override {
    // Gloo's own text has the bytes of the port swapped.
    const ::gloo::transport::tcp::Address parsed(std::vector(address.begin(), address.end()));
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    getnameinfo(reinterpret_cast<const sockaddr*>(&parsed.getSockaddr()), sizeof(sockaddr_storage),
                host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
    return std::string(host.data()) + " port " + port.data();
  }

  std::unique_ptr<Request> connect(std::string_view peer) override {
    return std::make_unique<Connecting>(*this, std::vector(peer.begin(), peer.end()));
  }

  std::unique_ptr<Request> send(int channel, std::span<const std::byte> bytes,
                                Content /*content*/) override {
    return post(true, channel, {const_cast<std::byte*>(bytes.data()), bytes.size()});
  }
  std::unique_ptr<Request> receive(int channel, std::span<std::byte> room) override {
    return post(false, channel, room);
  }
  std::unique_ptr<Request> flush() override { return post(false, kFlushSlot, {&receipt_in_, 1}); }

  void abort() override {
    std::call_once(aborting_, [this] {
      if (!kCanAbortConnect<> && is_connecting_) {
        aborted_ = true;  // The pair closes when its context is freed.
        return;
      }
      // Unlike Pair::close, a timeout closes without a reset, and tells the posted operations.
      std::byte unused{};
      try {
        context_->createUnboundBuffer(&unused, 1)->waitRecv(0ms);
      } catch (const std::exception&) {
        aborted_ = true;
      }
    });
    owner_->wake();  // Gloo does not tell one that is in mid-transfer.
  }

  std::string error_text() const override {
    const std::lock_guard lock(mutex_);
    return error_;
  }

 private:
  class Posted final : public Request {
   public:
    Posted(Connection& connection, Operation operation, State state)
        : connection_(connection), operation_(std::move(operation)), state_(state) {}
    ~Posted() override {
      if (state_ != Done) connection_.abort();
    }

    State wait() override {
      if (state_ != Pending) return state_;
      const Transport::Waiting waiting(*connection_.owner_, operation_);
      if (connection_.aborted_) return settle() ? Done : Broken;
      look(kEndless);
      return state_;
    }

    bool settle() override {
      while (state_ == Pending) look(0ms);  // An earlier interruption may end the first wait.
      return state_ == Done;
    }

   private:
    void look(std::chrono::milliseconds limit) {
      if (!connection_.attempt([&] { state_ = operation_.wait(limit) ? Done : Pending; })) {
        state_ = Broken;
      }
    }

    Connection& connection_;
    Operation operation_;
    State state_;
  };

  /// Gloo's connect blocks, so it gets a thread. If that cannot be ended, it keeps the context.
  class Connecting final : public Request {
   public:
    Connecting(Connection& connection, std::vector<char> peer) : connection_(connection) {
      const auto task = std::make_shared<std::packaged_task<void(::gloo::transport::Context&)>>(
          [peer = std::move(peer)](auto& context) { context.getPair(kPeer)->connect(peer); });
      outcome_ = task->get_future();
      thread_ = connection.owner_->start_thread(
          "rankwise-dial", [task, context = connection.context_] { (*task)(*context); });
      connection.is_connecting_ = true;
    }
    ~Connecting() override { settle() || kCanAbortConnect<> ? thread_.join() : thread_.detach(); }

    State wait() override { return state_after(kSlice); }
    State poll() override { return state_after(0ms); }
    bool settle() override {
      if (poll() != Done) connection_.abort();
      return state_ == Done;
    }

   private:
    State state_after(std::chrono::milliseconds limit) {
      if (state_ != Pending) return state_;
      if (connection_.aborted_) return state_ = Broken;
      if (outcome_.wait_for(limit) != std::future_status::ready) return Pending;
      connection_.is_connecting_ = false;
      const bool worked = connection_.attempt([this] {
        outcome_.get();
        connection_.offer_receipt();
      });
      return state_ = worked ? Done : Broken;
    }

    Connection& connection_;
    State state_ = Pending;
    std::future<void> outcome_;
    std::thread thread_;
  };

  /// Gloo's thread sends this when the peer's flush() asks for it, and that request comes after all
  /// that the peer has written.
  void offer_receipt() {
    const NoSigpipe quiet;
    receipt_ = context_->createUnboundBuffer(&receipt_out_, 1);
    receipt_->send(kPeer, kFlushSlot);
  }

  std::unique_ptr<Request> post(bool sends, std::uint64_t slot, std::span<std::byte> bytes) {
    Operation operation{context_->createUnboundBuffer(bytes.data(), bytes.size()), sends};
    UnboundBuffer& buffer = *operation.buffer;
    const NoSigpipe quiet;
    const bool posted =
        attempt([&] { sends ? buffer.send(kPeer, slot) : buffer.recv(kPeer, slot); });
    return std::make_unique<Posted>(*this, std::move(operation),
                                    posted ? Request::Pending : Request::Broken);
  }

  /// Returns false if the action throws, and keeps the first error.
  template <class Action>
  bool attempt(Action action) {
    try {
      action();
      return true;
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      if (error_.empty()) error_ = reason_in(error.what());
      return false;
    }
  }

  std::shared_ptr<Transport> owner_;
  std::shared_ptr<::gloo::transport::Context> context_;
  std::string address_;
  std::byte receipt_in_{};
  std::byte receipt_out_{};
  std::unique_ptr<UnboundBuffer> receipt_;
  std::atomic<bool> is_connecting_{false};
  std::once_flag aborting_;
  std::atomic<bool> aborted_{false};
  mutable std::mutex mutex_;
  std::string error_;
};

std::unique_ptr<transports::Connection> Transport::open() {
  return std::make_unique<Connection>(shared_from_this());
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void rankwise_make_transport(
    const ModuleContext& context, std::shared_ptr<transports::Transport>& made) {
  made = std::make_shared<Transport>(context);
}

}  // namespace rankwise::transports::gloo
