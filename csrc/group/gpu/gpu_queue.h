#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "group/job_context.h"
#include "group/p2p/progress_engine.h"
#include "group/sequencer.h"
#include "group/gpu/watchdog.h"

namespace rankwise::group {

/// Puts a group's valid calls on GPU streams, on the caller's thread and in the order of the calls.
/// It hands each to the Sequencer or the Messenger to be compared, and to the Watchdog to be
/// followed. `aside` asks for the group's own stream instead of the caller's.
class GpuQueue {
 public:
  GpuQueue(std::weak_ptr<Core> core, Job& job, Health& health, Journal& journal,
           Sequencer& sequencer, Messenger& messenger)
      : core_(std::move(core)),
        job_(job),
        health_(health),
        journal_(journal),
        sequencer_(sequencer),
        messenger_(messenger) {}

  /// Collective. Otherwise the first call does it.
  void connect();

  /// The GPU, once a call or connect() has needed it.
  std::optional<int> device() const;

  std::shared_ptr<Completion> collective(const Op& op, backends::Signature signature, Gpu where,
                                         bool aside);
  std::vector<std::shared_ptr<Completion>> messages(std::span<const Op> ops, Gpu where, bool aside);

  /// Before closing: waits for the calls that have returned, and with `patient` for all
  /// collectives. Without it, it waits only a few seconds.
  void drain(bool patient);

  /// As drain(false), for a group that may stay open. Returns whether a call that has returned has
  /// failed, or has not finished.
  bool breaks_promise_at_exit();

  /// The group must have failed or closed. Returns whether a call failed after it had returned.
  bool stop();

 private:
  /// Takes the queue, and loads the backend.
  std::unique_lock<std::mutex> enter();
  void require_usable(const Op& op, Gpu where);
  void join();
  /// `introduce` starts the comparison, and `launch` gives the work to the backend.
  void fly(const FlightPtr& flight, const std::function<void()>& introduce,
           const std::function<void(gpu::Stream)>& launch);
  void launch_even(const Op& op, const backends::Signature& signature, gpu::Stream stream);
  void launch_uneven(const Op& op, const Flight& flight, std::span<const backends::Bytes> rooms,
                     gpu::Stream stream);
  std::vector<backends::Bytes> make_room(const Op& op, const Flight& flight);
  void await_backend();
  std::shared_ptr<Watchdog> watchdog() const;

  std::weak_ptr<Core> core_;
  Job& job_;
  Health& health_;
  Journal& journal_;
  Sequencer& sequencer_;
  Messenger& messenger_;

  std::mutex queue_;  ///< Held through a call. It guards these three.
  gpu::Device* device_ = nullptr;
  std::shared_ptr<backends::GpuBackend> backend_;
  gpu::Owned side_;

  mutable std::mutex mutex_;  ///< Writing these takes both locks.
  std::shared_ptr<Watchdog> watchdog_;
  std::optional<int> index_;
};

}  // namespace rankwise::group
