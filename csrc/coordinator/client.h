#pragma once

#include <atomic>
#include <mutex>

#include "coordinator/group_records.h"
#include "net/loop.h"
#include "net/secret.h"

namespace rankwise::coordinator {

class Link;
struct StandbyOptions;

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
  /// The coordinator can move only if all ranks have a `standby`. `check` may throw to end the
  /// wait.
  static std::shared_ptr<CoordinatorClient> join(std::shared_ptr<net::Loop> loop,
                                                 const net::Endpoint& store, const net::Key& key,
                                                 const JoinRequest& request,
                                                 const Deadline& deadline, std::string& why,
                                                 const StandbyOptions* standby = nullptr,
                                                 const std::function<void()>& check = {});
  /// The same for a newcomer, which waits until the job's ranks admit it. It also returns null if
  /// no job is running there, or the deadline has passed.
  static std::shared_ptr<CoordinatorClient> join_running(
      std::shared_ptr<net::Loop> loop, const net::Endpoint& coordinator, const net::Key& key,
      const JoinRequest& request, const Deadline& deadline, std::string& why,
      const StandbyOptions& standby, Admittance& admittance);
  ~CoordinatorClient();

  const JobInfo& job_info() const { return job_info_; }
  /// Only this job's ranks can compute it, and it never leaves the process.
  const std::string& secret() const { return secret_; }
  /// The address of this host that other hosts are most likely to reach.
  std::string own_address() const;
  /// Whether this is the only rank of a job that has no coordinator.
  bool is_alone() const { return link_ == nullptr; }
  /// Whether a newcomer waits, as far as this rank has heard.
  bool newcomers_wait() const { return newcomers_wait_.load(std::memory_order_relaxed); }

  /// A new listener first gets the losses so far, and the events that came before any listener.
  void subscribe(Listener& listener);
  void unsubscribe(Listener& listener);

  /// These do not wait. publish() tells all the job's ranks, including this one.
  void publish(const Event& event) { notify(encode(Topic::Publish, event)); }
  void send_to(int rank, const std::string& group, std::string_view text) {
    notify(encode(Topic::PeerMessage, rank, group, text));
  }
  /// From now on this rank may ask for the group's views. It has formed once all its ranks hold it.
  void hold(const std::string& group) { groups_.hold(group); }
  void note_formed(const std::string& group) { groups_.note_formed(group); }
  /// Tells the coordinator not to wait for this rank when the group's other ranks shrink it.
  void opt_out(const std::string& group, const RankRuns& members);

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
  /// If the coordinator is lost, it asks the next one.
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
  std::string ask_briefly(const std::string& request, Seconds limit);
  std::string ask_ranks(Query query, const std::string& group);
  std::string answer_locked(Query query, const std::string& group) const;
  void make_link(std::shared_ptr<net::Loop> loop, const net::Key& key);
  void set_job(const net::Key& key, JobInfo job_info);

  int rank_ = 0;
  pthread_t maker_ = pthread_self();  ///< The program's thread whose stack stands for the rank.
  std::string secret_ = net::make_secret();

  std::mutex mutex_;
  JobInfo job_info_;
  std::vector<Listener*> listeners_;
  std::vector<Event> replayed_;

  std::atomic<bool> newcomers_wait_{false};
  GroupRecords groups_;
  std::unique_ptr<Link> link_;  ///< It comes last, since its thread uses the other members.
};

using ClientPtr = std::shared_ptr<CoordinatorClient>;

}  // namespace rankwise::coordinator
