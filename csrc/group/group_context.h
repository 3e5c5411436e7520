#pragma once

#include "diagnostics/flight_recorder.h"
#include "group/oob_router.h"
#include "group/stall_detector.h"

namespace rankwise::group {

/// The parts of a group that all its calls use. It passes on to them what the backend reports, and
/// what arrives from the coordinator. That happens on the network thread, so a rank answers queries
/// whatever its program is doing.
class GroupContext final : public backends::Monitor,
                           private coordinator::CoordinatorClient::Listener {
 public:
  /// `is_replaced` says whether shrink() has been called on the group.
  GroupContext(Identity identity, Seconds timeout, coordinator::ClientPtr coordinator,
               std::weak_ptr<coordinator::CoordinatorClient> world, RecentFailure& recent,
               std::function<bool()> is_replaced);
  ~GroupContext() override { unsubscribe(); }

  const Identity& identity() const { return client.identity(); }
  /// With `brief`, it has only the running calls and the last ones.
  GroupStatus status(bool brief) const;
  /// Adds these to the status, once the group has formed.
  void note_backend(std::string name, bool encrypts_arrays);
  /// These two tell errors where in the program the running collective was made. `origin` is that
  /// of a started call, or else empty.
  void note_origin(std::string origin);
  void note_caller() { caller_ = pthread_self(); }
  /// Lets go of the coordinator. One thread at a time may call it.
  void unsubscribe();

  void stalled(Stall& stall, const Signature& call,
               const std::function<std::vector<PendingRank>()>& pending) override {
    stalls.check_collective(stall, call, collective_timeout, pending);
  }
  void compare(std::span<const Signature> calls) override { mismatches.compare(calls); }
  void entered(const Signature& call) override { stalls.entered(call); }
  bool gone(int rank) const override { return errors.gone(rank); }
  void connection_failed(int rank, Failure::Kind kind, std::string_view verb,
                         std::string_view details) override;

  GroupClient client;
  ErrorState errors;
  MismatchReporter mismatches{client, errors};
  StallDetector stalls;
  OobRouter oob{client};
  diagnostics::FlightRecorder recorder;
  /// The Op::timeout of the running collective. Only the thread that runs it uses this.
  Seconds collective_timeout{};
  /// Whether the coordinator at which the group was made has been lost without notice.
  std::atomic<bool> lost_coordinator{false};

 private:
  /// Answers the queries of a larger job, whose events do not concern the group.
  struct WorldListener final : Listener {
    explicit WorldListener(const GroupContext& group) : context(group) {}
    void on_event(const Event& /*event*/) override {}
    std::string answer(Query query, const std::string& group) const override {
      const bool is_about_a_group = query == Query::Progress || query == Query::UserLine;
      return is_about_a_group ? "" : context.answer(query, group);
    }
    const GroupContext& context;
  };

  void on_event(const Event& event) override;
  std::string answer(Query query, const std::string& group) const override;

  std::function<bool()> is_replaced_;
  std::size_t job_size_;
  std::atomic<pthread_t> caller_{pthread_self()};
  mutable std::mutex mutex_;  ///< It guards the next three.
  std::string origin_;
  std::string backend_;
  bool encrypts_arrays_ = true;
  coordinator::ClientPtr subscribed_;
  WorldListener world_listener_{*this};
  coordinator::ClientPtr subscribed_world_;
};

}  // namespace rankwise::group
