// Asks a store's coordinator what its jobs are doing, as a client that is not a rank.

#include <map>

#include "coordinator/beacon_search.h"
#include "coordinator/connect.h"
#include "coordinator/protocol.h"
#include "diagnostics/status_codec.h"
#include "rankwise/status.h"

namespace rankwise {

std::vector<JobStatus> inspect(const std::string& host, int port, const InspectOptions& options) {
  using coordinator::JobSnapshot;
  const auto endpoint = net::Endpoint::checked(host, port);
  const Deadline deadline(coordinator::query_timeout(coordinator::Query::Status));
  std::string why;
  const auto loop = std::make_shared<net::Loop>();
  const std::string secret = net::find_secret(options.token);
  const auto connect = [&](const net::Endpoint& to, const net::Key& key) {
    return net::Client::connect(loop, to, coordinator::client_options(key), deadline, why);
  };
  auto client = connect(coordinator::launcher_store(endpoint).value_or(endpoint), {secret});
  if (std::string ignored; !client) {
    const auto beacons = coordinator::BeaconAddress::of(secret, "", port);
    if (const auto moved =
            coordinator::find_coordinator(loop, {endpoint.host}, beacons, "", ignored)) {
      client = connect(moved->coordinator, net::Key::derive(secret, moved->key_name));
    }
  }
  if (!client) throw RendezvousError(coordinator::unreachable(endpoint, deadline, why));
  const auto ask = [&](const auto&... request) {
    return coordinator::ask(*client, endpoint, encode(request...),
                            Deadline(5 * deadline.timeout()));
  };

  const auto query = options.history ? coordinator::Query::History : coordinator::Query::Status;
  std::map<std::uint64_t, coordinator::Payloads> answers;
  std::map<std::uint64_t, coordinator::Payloads> stacks;
  for (const JobSnapshot& snapshot :
       decode<std::vector<JobSnapshot>>(ask(coordinator::Topic::Snapshot))) {
    const auto ask_ranks = [&](coordinator::Query what) {
      return coordinator::decode_payloads(ask(coordinator::Topic::QueryJob, snapshot.job, what));
    };
    answers[snapshot.job] = ask_ranks(query);
    if (options.stacks) stacks[snapshot.job] = ask_ranks(coordinator::Query::Stack);
  }
  // A second snapshot keeps a rank that has left meanwhile from being taken for a silent one.
  std::vector<JobStatus> jobs;
  for (const JobSnapshot& snapshot :
       decode<std::vector<JobSnapshot>>(ask(coordinator::Topic::Snapshot))) {
    if (snapshot.job != 0 && !answers.contains(snapshot.job)) continue;
    for (RankStatus& rank :
         jobs.emplace_back(diagnostics::combine(snapshot, answers[snapshot.job]))) {
      const std::string& stack = stacks[snapshot.job][rank.rank];
      if (!stack.empty()) rank.stack = decode<std::vector<std::string>>(stack);
    }
  }
  return jobs;
}

}  // namespace rankwise
