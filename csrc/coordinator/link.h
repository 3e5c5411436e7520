#pragma once

#include <condition_variable>
#include <thread>

#include "coordinator/group_records.h"
#include "coordinator/standby.h"
#include "coordinator/successor_search.h"

namespace rankwise::coordinator {

/// A rank's connection to whichever process is its job's coordinator. When that one is lost or
/// says goodbye, a thread looks for the next, and meanwhile notifications are kept. Any thread may
/// use it, though the loop's may only notify.
///
/// Its state changes only on the loop's thread.
class Link {
 public:
  /// These run on the loop's thread.
  struct Events {
    /// It gets the coordinator's events, and CoordinatorLost unless the move was announced.
    std::function<void(const Event&)> event;
    /// The rank follows a new coordinator, which has those ranks.
    std::function<void(const RankRuns&)> moved;
  };

  Link(std::shared_ptr<net::Loop> loop, net::Key key, const GroupRecords& groups, Events events);
  /// Says goodbye. If this rank is the coordinator, it then hands the job over.
  ~Link();

  /// Makes one attempt, as net::Client::connect. Then it sends the request, with the address of the
  /// standby if there is to be one, and returns the reply. It may throw Disconnected.
  std::optional<std::string> join(const net::Endpoint& store, Topic topic, JoinRequest request,
                                  const StandbyOptions* standby, const Deadline& deadline,
                                  std::string& why, const std::function<void()>& check = {});
  /// Call it with what the reply says. Only from now on is the coordinator's loss reported.
  void start(const JobInfo& job);
  /// The same for a newcomer.
  void start(const Admittance& admittance);

  void notify(std::string message);
  /// As net::Client::call. It waits for a move that was announced. With `outlast_loss` it also
  /// waits for one that follows a loss, and makes the request again.
  std::string call(const std::string& request, const Deadline& deadline,
                   const std::function<void()>& check = {}, bool outlast_loss = false);

  /// Why there is no coordinator, once call() has thrown Disconnected.
  Failure loss() const;
  /// The address of this host that other hosts are most likely to reach.
  std::string own_address() const;

 private:
  enum class State : std::uint8_t { Joining, Attached, HandingOver, Searching, Gone };

  /// One connection. Until it has ended, only the loop's thread uses its state.
  struct Attempt {
    std::optional<net::CloseInfo> close_info;
    std::optional<Event> dismissal;
    bool hands_over = false;
    std::unique_ptr<net::Client> client;  ///< It is destroyed first, since it sets the others.
  };

  /// The process that the rank follows.
  struct Followed {
    net::Endpoint endpoint;
    std::optional<int> rank;
    Process process;
    bool has_keys = true;
    net::Endpoint address{};  ///< The endpoint with an IP address for its host.
  };

  net::Client::Options options_for(Attempt& attempt);
  /// Returns the connection that it replaces, which must not be destroyed on the loop's thread.
  std::shared_ptr<Attempt> attach(const std::shared_ptr<Attempt>& attempt, Followed followed);
  void on_event(Attempt& attempt, const Event& event);
  void on_update(Attempt& attempt, RosterUpdate update);
  void on_end(const Attempt& attempt);
  Failure describe_loss(const net::CloseInfo& close_info) const;
  void give_up(const Failure& failure);

  /// The caller holds the mutex. Returns whether the thread runs.
  bool start_searcher();
  void run_searches();
  void search();
  void open_standby(const std::string& address, const StandbyOptions& options);
  void close_standby();

  const std::shared_ptr<net::Loop> loop_;
  const net::Key key_;
  const GroupRecords& groups_;
  const Events events_;
  const Seconds heartbeat_timeout_;
  std::unique_ptr<Standby> standby_;  ///< It lives on the loop's thread.
  JoinRequest request_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::Joining;
  std::shared_ptr<Attempt> current_;
  Followed followed_;
  std::string address_;
  std::vector<std::string> unsent_;
  net::CloseInfo close_info_;  ///< How the last connection ended. A goodbye announces a move.
  Failure loss_;
  bool knows_cause_ = false;  ///< Whether `loss_` says more than a search that fails could.
  Deadline proof_deadline_{Seconds{0}};
  bool closing_ = false;
  std::thread searcher_;
};

}  // namespace rankwise::coordinator
