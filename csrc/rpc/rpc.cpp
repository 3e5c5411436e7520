// The C++ program's worker: its handlers, and the threads that run them.

#include "rankwise/rpc.h"

#include <fmt/format.h>

#include <cstdlib>
#include <map>

#include "base/process.h"
#include "rankwise/detail/agent.h"
#include "rankwise/world.h"

namespace rankwise::rpc {
namespace {

using detail::Agent;

struct HandlerRegistry {
  /// It is never destroyed, because handlers may still run during exit.
  static HandlerRegistry& get() {
    static auto* const registry = new HandlerRegistry();
    return *registry;
  }

  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const Handler>> handlers;
  std::shared_ptr<Agent> agent;
};

std::shared_ptr<Agent> current() {
  const std::lock_guard lock(HandlerRegistry::get().mutex);
  if (HandlerRegistry::get().agent) return HandlerRegistry::get().agent;
  throw Error("RPC is not running; call init_rpc() first");
}

std::string run_handler(const detail::IncomingCall& request) {
  std::unique_lock lock(HandlerRegistry::get().mutex);
  const auto found = HandlerRegistry::get().handlers.find(request.handler);
  if (found == HandlerRegistry::get().handlers.end()) {
    throw std::invalid_argument(request.handler.empty()
                                    ? "a C++ program runs named handlers, and no Python function"
                                    : "there is no such handler");
  }
  const auto handler = found->second;
  lock.unlock();
  return (*handler)(request.parts.at(0).view());
}

detail::Message owning(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {{*owner}, owner};
}

void start_taker(const std::shared_ptr<Agent>& agent);

void serve(const std::shared_ptr<Agent>& agent) {
  while (const auto request = agent->node().take()) {
    const auto refuse = [&](std::string_view why) {
      constexpr int kLongest = 1 << 16;
      const std::string text = fmt::format("handler \"{}\" on worker \"{}\": {}", request->handler,
                                           agent->names()[agent->rank()], why);
      agent->node().reply(*request, owning(text.substr(0, kLongest)), true);
    };
    try {
      if (request->last_taker) start_taker(agent);
      agent->node().reply(*request, owning(run_handler(*request)), false);
    } catch (const std::exception& error) {
      refuse(error.what());
    } catch (...) {
      refuse("it threw something that is not a std::exception");
    }
  }
}

/// The thread is detached, since nothing can end a handler that is stuck.
void start_taker(const std::shared_ptr<Agent>& agent) {
  start_thread("rankwise-rpc", [agent] { serve(agent); }).detach();
}

void stop() {
  std::unique_lock lock(HandlerRegistry::get().mutex);
  const auto agent = std::exchange(HandlerRegistry::get().agent, nullptr);
  lock.unlock();
  if (agent) agent->close();
}

detail::Call start(std::string_view to, std::string_view handler, std::string_view argument,
                   std::optional<Seconds> timeout) {
  if (handler.empty()) throw std::invalid_argument("a handler's name must not be empty");
  const auto agent = current();
  // The argument is copied, because after a timeout it may still be on its way.
  return agent->call(agent->rank_of(to), handler, owning(std::string(argument)), timeout);
}

std::string result_of(const detail::Call& call) {
  const detail::Reply reply = call.take();
  std::string bytes(reply.parts.at(0).view());
  if (reply.raised) throw RemoteError(bytes);
  return bytes;
}

}  // namespace

void register_handler(const std::string& name, Handler handler) {
  if (name.empty() || !handler) {
    throw std::invalid_argument("a handler needs a name and a function");
  }
  auto shared = std::make_shared<const Handler>(std::move(handler));
  const std::lock_guard lock(HandlerRegistry::get().mutex);
  HandlerRegistry::get().handlers[name].swap(shared);
}

void init_rpc(const std::string& name, const Options& options) {
  std::unique_lock lock(HandlerRegistry::get().mutex);
  const bool running = HandlerRegistry::get().agent != nullptr;
  lock.unlock();
  if (running) {
    constexpr const char* kReason = "RPC is running already; call join_rpc() first";
    (options.group ? *options.group : default_group()).refuse(kReason);
    throw Error(kReason);
  }
  const auto agent = std::make_shared<Agent>(name, options);
  lock.lock();
  HandlerRegistry::get().agent = agent;
  start_taker(agent);
  [[maybe_unused]] static const int registered = std::atexit(stop);
}

std::vector<std::string> worker_names() { return current()->names(); }

std::string rpc_sync(std::string_view to, std::string_view handler, std::string_view argument,
                     std::optional<Seconds> timeout) {
  const detail::Call call = start(to, handler, argument, timeout);
  call.wait();
  return result_of(call);
}

std::future<std::string> rpc_async(std::string_view to, std::string_view handler,
                                   std::string_view argument, std::optional<Seconds> timeout) {
  const auto promise = std::make_shared<std::promise<std::string>>();
  auto future = promise->get_future();
  try {
    const detail::Call call = start(to, handler, argument, timeout);
    call.when_done([call, promise] {
      try {
        promise->set_value(result_of(call));
      } catch (const std::exception&) {
        promise->set_exception(std::current_exception());
      }
    });
  } catch (const Error& error) {
    if (error.ranks().empty()) throw;  // It is not the callee's fault.
    promise->set_exception(std::current_exception());
  }
  return future;
}

void sync_rpc(std::optional<Seconds> timeout) { current()->sync(timeout); }

void join_rpc(std::optional<Seconds> timeout) {
  const auto agent = current();
  try {
    agent->sync(timeout);
  } catch (...) {
    if (!agent->node().serves_here()) stop();
    throw;
  }
  stop();
}

}  // namespace rankwise::rpc
