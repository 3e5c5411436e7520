#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "group/gpu/gpu_communicator.h"
#include "group/job_context.h"

namespace rankwise::group {

/// Sets up one GpuCommunicator with the other ranks, on a thread of its own. A rank that cannot
/// wait for the others' programs invites them, and their connectors then take part by themselves.
///
/// NCCL refuses ranks that share a GPU. So the ranks first compare their GPUs, and if two have the
/// same, all agree to go through host memory instead.
class GpuConnector {
 public:
  enum Purpose : std::uint8_t {
    Collectives,  ///< It needs every rank.
    Messages,     ///< It is made of the ranks that have a GPU and have not left.
  };

  /// `on_load` runs once the GPU's driver is loaded.
  GpuConnector(Purpose purpose, JobContext& job, GroupContext& context,
               std::function<void()> on_load);

  /// Loads the backend if need be. If it cannot, the group fails.
  GpuCommunicator& communicator();
  /// Returns null if nothing has needed the backend.
  GpuCommunicator* loaded() const { return loaded_; }

  /// Call it before a connect() that all ranks make as the group is made.
  void descend_from(GpuAncestry ancestry);
  /// Returns null unless the set-up has kept an origin, and that has not been taken.
  std::shared_ptr<GpuOrigin> origin();
  std::shared_ptr<GpuOrigin> take_origin();

  /// Waits for the set-up, and returns whether the calls go from GPU to GPU. For collectives it
  /// invites the other ranks only once `patience` has passed.
  bool connect(Seconds timeout, const Deadline& patience);

  /// For a group that is about to close. It finishes a set-up that this rank has begun, and
  /// declines later ones.
  void finish();
  /// Waits for the thread and the watchdog. The group must have failed or closed, and must call
  /// this before it destroys the connector.
  void stop();

 private:
  enum Kind : std::uint8_t { Invitation, Place, Absent, UniqueId };
  enum State : std::uint8_t { Idle, Running, Direct, ThroughHost, GivenUp };
  using Places = std::map<int, std::string>;

  /// Throws Error if there is no GPU or NCCL.
  GpuCommunicator& load();
  void start(Seconds timeout);
  void on_message(int sender, const std::string& text);
  void tell(int rank, Kind kind, const std::string& text = {});
  void tell_all(Kind kind, const std::string& text = {});

  State set_up(Seconds timeout, bool is_closing);
  std::optional<Places> meet_for_messages(Seconds timeout, bool is_closing);
  /// Waits until `missing`, which runs under the lock, returns no ranks.
  void await_peers(Seconds timeout, const std::function<std::vector<int>()>& missing);
  bool share_a_gpu(const Places& places) const;
  /// Meets all ranks, and settles which way they all can take. Returns their places.
  Places meet_for_collectives(const GpuAncestry& ancestry, backends::GpuJoin& how, Seconds timeout);
  bool can_descend(const GpuAncestry& ancestry);
  void join(const Places& places, const GpuAncestry& ancestry, backends::GpuJoin how,
            Seconds timeout);

  const Purpose purpose_;
  const std::string topic_ = purpose_ == Collectives ? "gpu collectives" : "gpu messages";
  JobContext& job_;
  GroupContext& context_;
  std::function<void()> on_load_;

  std::mutex loading_;  ///< It guards the next member.
  std::shared_ptr<GpuCommunicator> communicator_;
  std::atomic<GpuCommunicator*> loaded_{nullptr};
  std::atomic<State> state_{Idle};
  std::atomic<bool> invited_{false};

  std::mutex mutex_;
  std::thread thread_;
  bool closing_ = false;
  std::map<int, std::optional<std::string>> answers_;  ///< A place, or nothing if it is absent.
  std::optional<std::string> unique_id_;
  GpuAncestry ancestry_;
  std::shared_ptr<GpuOrigin> origin_;
};

}  // namespace rankwise::group
