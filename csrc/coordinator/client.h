#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "net/client.h"
#include "coordinator/protocol.h"
#include "diagnostics/status_codec.h"

namespace rankwise::coordinator {

/// A rank's connection to its job's store. While it is open the rank counts as alive; destroying it
/// says goodbye. The job's groups share it.
class CoordinatorClient {
 public:
  /// Hears notices, on the network thread. It must not block, or call the CoordinatorClient.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void hear(const Notice& notification) = 0;
    /// Its part of the answer to a roll call, if it has one.
    virtual std::string answer(Query, const std::string& /*group*/) const { return {}; }
  };

  /// The only rank of a job that has no store.
  CoordinatorClient();

  /// Makes one attempt to reach the store, then waits until all ranks have joined. Returns null and
  /// sets `why` if the store is not there, or shuts down meanwhile as the previous job's would.
  static std::shared_ptr<CoordinatorClient> join(const net::Endpoint& store, const std::string& token,
                                          const JoinRequest& card, const Deadline& deadline,
                                          std::string& why);

  ~CoordinatorClient();

  const JobInfo& job_info() const { return job_info_; }

  /// The address of this host that other hosts are most likely to reach.
  std::string own_address() const;

  /// A new listener first hears of the deaths so far, and of what came before any listener.
  void subscribe(Listener& listener);
  void unsubscribe(Listener& listener);

  /// Tells all the job's ranks, this one included. It does not wait.
  void publish(const Notice& notification);

  /// Waits briefly for a round trip. After one, the store has what this rank has published, and
  /// this rank has heard what the store had passed on.
  void synchronize();

  /// Waits until the ranks that answer the store have heard what this rank has published. Returns
  /// false if the store is still there, and did not reply in time.
  bool await_delivery();

  /// Waits for all who attend, and returns the notes that are not empty, by index. A TimeoutError
  /// holds the indexes of those who did not come. `check` may throw to end the wait.
  std::map<int, std::string> meet(const BarrierRequest& attendance, const Deadline& deadline,
                                  const std::function<void()>& check);

  /// Waits for the store to say who is left of a group. `check` may throw to end the wait.
  MembershipResult muster(const MembershipRequest& muster, const std::function<void()>& check);

  /// The histories of all the job's ranks, or of this one alone if there is no store to ask.
  JobStatus histories();

  /// What the ranks answer about Progress or Waits, by global rank. Empty if the store does not.
  std::map<int, std::string> call_roll(Query query, const std::string& group = {});

  /// "rank 3 (node-b, pid 4121)" for each global rank, or "rank 3" if the store does not answer.
  /// Ranks ask when they need this, so that joining does not download the whole job.
  std::vector<std::string> describe(const std::vector<int>& ranks);

 private:
  void hear(const Notice& notification);
  /// These throw if the store does not reply in time.
  std::string ask_briefly(std::string request, Seconds limit);
  std::string ask_ranks(Query query, const std::string& group);
  std::string answer_locked(Query query, const std::string& group) const;
  Failure loss(const net::CloseInfo& close_info) const;
  void store_ended(const net::CloseInfo& close_info);

  net::Endpoint store_;
  int rank_ = 0;
  std::mutex mutex_;
  JobInfo job_info_;
  bool joined_ = false;
  std::optional<net::CloseInfo> early_end_;  ///< If the store went between its reply and our reading.
  std::vector<Listener*> listeners_;
  std::vector<Notice> missed_;
  std::unique_ptr<net::Client> client_;
};

}  // namespace rankwise::coordinator
