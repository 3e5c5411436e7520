// Asks a store, as a client that is no rank, what its jobs are doing.

#include <map>

#include "rankwise/status.h"
#include "coordinator/connect.h"
#include "coordinator/protocol.h"
#include "diagnostics/status_codec.h"

namespace rankwise {

std::vector<JobStatus> inspect(const std::string& host, int port, const InspectOptions& options) {
  using store::JobSnapshot;
  const auto endpoint = net::Endpoint::checked(host, port);
  const Deadline deadline(store::kRollCallTime);
  std::string why;
  const auto client = net::Client::connect(
      std::make_shared<net::Loop>(), store::launcher_store(endpoint).value_or(endpoint),
      store::client_options(options.token.value_or(env::token())), deadline, why);
  if (!client) throw RendezvousError(store::unreachable(endpoint, deadline, why));
  const auto ask = [&](const auto&... request) {
    return store::ask(*client, endpoint, encode(request...), Deadline(5 * store::kRollCallTime));
  };

  const auto query = options.history ? store::Query::History : store::Query::Status;
  std::map<std::uint64_t, std::map<int, std::string>> answers;
  for (const JobSnapshot& census : decode<std::vector<JobSnapshot>>(ask(store::Topic::JobSnapshot))) {
    answers[census.job] = store::decode_notes(ask(store::Topic::Survey, census.job, query));
  }
  // Again, so that a rank that has left meanwhile is not taken for a silent one.
  std::vector<JobStatus> jobs;
  for (const JobSnapshot& census : decode<std::vector<JobSnapshot>>(ask(store::Topic::JobSnapshot))) {
    if (census.job == 0 || answers.contains(census.job)) {
      jobs.push_back(store::combine(census, answers[census.job]));
    }
  }
  return jobs;
}

}  // namespace rankwise
