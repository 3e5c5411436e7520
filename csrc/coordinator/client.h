#pragma once

#include <mutex>

#include "coordinator/protocol.h"
#include "net/client.h"

namespace rankwise::coordinator {

/// A rank's connection to its job's coordinator, which all the job's groups share. The rank counts
/// as alive while it is open, and destroying it says goodbye.
class CoordinatorClient {
 public:
  /// Its methods run on the network thread. They must not block, or call the CoordinatorClient.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_event(const Event& event) = 0;
    /// Returns its part of the rank's answer to a query. The parts are concatenated.
    virtual std::string answer(Query, const std::string& /*group*/) const { return {}; }
  };

  /// For the only rank of a job that needs no coordinator.
  explicit CoordinatorClient(int rank = 0);
  /// Makes one attempt to reach the store, then waits until all ranks have joined. Returns null and
  /// sets `why` if the store is not there, or shuts down meanwhile, as the previous job's would.
  static std::shared_ptr<CoordinatorClient> join(std::shared_ptr<net::Loop> loop,
                                                 const net::Endpoint& store, const net::Key& key,
                                                 const JoinRequest& request,
                                                 const Deadline& deadline, std::string& why);
  ~CoordinatorClient();

  const JobInfo& job_info() const { return job_info_; }
  /// Only this job's ranks can compute it, and it never leaves the process.
  const std::string& secret() const { return secret_; }
  /// The address of this host that other hosts are most likely to reach.
  std::string own_address() const;

  /// A new listener first gets the losses so far, and the events that came before any listener.
  void subscribe(Listener& listener);
  void unsubscribe(Listener& listener);

  /// These do not wait. publish() tells all the job's ranks, including this one.
  void publish(const Event& event) { notify(encode(Topic::Publish, event)); }
  void send_to(int rank, const std::string& group, std::string_view text) {
    notify(encode(Topic::PeerMessage, rank, group, text));
  }
  /// Tells the coordinator not to wait for this rank when the group's other ranks shrink it.
  void opt_out(const std::string& group, int size) { notify(encode(Topic::OptOut, group, size)); }

  /// Waits briefly for one round trip. After it, the coordinator has what this rank has published,
  /// and this rank has what the coordinator had relayed.
  void synchronize();
  /// Waits until the ranks that answer queries have received what this rank has published. Returns
  /// false if the coordinator is still there but did not reply in time.
  bool await_delivery();

  /// Returns the payloads that are not empty. A TimeoutError holds the indexes of the ranks that
  /// did not come. In this method and the next, `check` may throw to end the wait.
  Payloads barrier(const BarrierRequest& request, const Deadline& deadline,
                   const std::function<void()>& check);
  MembershipResult next_view(const MembershipRequest& request, const std::function<void()>& check);

  /// Returns the ranks' answers, or none if the coordinator does not reply.
  Payloads query(Query query, const std::string& group = {});
  /// Returns the job and its ranks' histories. Without a coordinator, the job has this rank alone.
  std::pair<JobSnapshot, Payloads> histories();

  /// Returns "rank 3 (node-b, pid 4121)" for each rank, or "rank 3" if the coordinator does not
  /// reply. It asks each time, so that joining need not download the whole job.
  std::vector<std::string> describe(const std::vector<int>& ranks);

 private:
  void notify(std::string message);
  void on_event(const Event& event);
  /// These throw if the coordinator does not reply in time.
  std::string ask_briefly(std::string request, Seconds limit);
  std::string ask_ranks(Query query, const std::string& group);
  std::string answer_locked(Query query, const std::string& group) const;
  Failure loss(const net::CloseInfo& close_info) const;
  void on_close(const net::CloseInfo& close_info);

  net::Endpoint store_;
  int rank_ = 0;
  std::string secret_ = net::make_secret();

  std::mutex mutex_;
  JobInfo job_info_;
  bool joined_ = false;
  std::optional<net::CloseInfo> early_close_;  ///< Set if it closed before join() read its reply.
  std::vector<Listener*> listeners_;
  std::vector<Event> replayed_;

  std::unique_ptr<net::Client> client_;
};

using ClientPtr = std::shared_ptr<CoordinatorClient>;

}  // namespace rankwise::coordinator
