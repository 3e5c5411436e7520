// The module's entry. A process's jobs share one worker for each address: UCX can hand the late
// events of one worker's socket to another worker's, and then aborts.

#include <unistd.h>

#include <atomic>
#include <condition_variable>

#include "transports/ucx/transport.h"

namespace rankwise::transports::ucx {
namespace {

class Transports {
 public:
  std::shared_ptr<Transport> share(const std::string& address) {
    if (const pid_t user = user_; user != 0 && user != getpid()) {
      throw std::runtime_error(
          "this process was forked while its parent used UCX, whose thread it lacks. Start it with "
          "spawn, or fork before the parent makes its group");
    }
    std::unique_lock lock(mutex_);
    for (; alive_.contains(address); ended_.wait(lock)) {
      if (auto found = alive_[address].lock()) return found;
    }
    const LogCapture capture;
    std::shared_ptr<Transport> made(new Transport(address),
                                    [this, address](Transport* done) { end(address, done); });
    alive_[address] = made;
    user_ = getpid();
    return made;
  }

 private:
  void end(const std::string& address, const Transport* transport) {
    const LogCapture capture;
    delete transport;
    const std::lock_guard lock(mutex_);
    alive_.erase(address);
    if (alive_.empty()) user_ = 0;
    ended_.notify_all();
  }

  std::atomic<pid_t> user_{0};
  std::mutex mutex_;
  std::condition_variable ended_;
  std::map<std::string, std::weak_ptr<Transport>> alive_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void rankwise_make_transport(
    const ModuleContext& context, std::shared_ptr<transports::Transport>& made) {
  static auto* const transports = new Transports();  // A transport may outlive the statics.
  made = transports->share(context.address);
}

}  // namespace rankwise::transports::ucx
