#include "store/survey.h"

#include "net/address.h"
#include "store/dial.h"
#include "store/messages.h"

namespace rankwise {
namespace store {
namespace {

using std::chrono::nanoseconds;

template <class State>
State read_state(Reader& in, State last) {
  const auto state = in.get<State>();
  if (state > last) throw Error("received a malformed status");
  return state;
}

GroupStatus read_group(Reader& in) {
  GroupStatus group{in.get<std::string>(), in.get<std::string>(), in.get<bool>(), {}};
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    group.calls.push_back(
        {in.get<std::uint64_t>(), in.get<std::string>(), read_state(in, CallRecord::Failed),
         in.get<bool>(), in.get<int>(),
         std::chrono::system_clock::time_point(nanoseconds(in.get<std::int64_t>())),
         Seconds(in.get<double>())});
  }
  return group;
}

}  // namespace

Census::Member Census::Member::read(Reader& in) {
  return {read_state(in, RankStatus::Missing), in.get<Process>()};
}

std::string encode_status(const GroupStatus& group) {
  Writer out;
  out.put(group.id, group.error, group.replaced, std::uint64_t{group.calls.size()});
  for (const CallRecord& call : group.calls) {
    const std::int64_t start = nanoseconds(call.start.time_since_epoch()).count();
    out.put(call.number, call.call, call.state, call.awaited, call.peer, start,
            call.duration.count());
  }
  return out.take();
}

JobStatus combine(const Census& census, const std::map<int, std::string>& answers) {
  JobStatus job;
  for (const auto& [state, process] : census.members) {
    const int rank = static_cast<int>(job.size());
    job.push_back({rank, state, process.host, process.pid, {}});
    const auto answer = answers.find(rank);
    if (answer == answers.end()) continue;
    job.back().state = RankStatus::Answered;
    for (Reader in(answer->second); !in.rest().empty();) {
      job.back().groups.push_back(read_group(in));
    }
  }
  return job;
}

}  // namespace store

std::vector<JobStatus> inspect(const std::string& host, int port, const InspectOptions& options) {
  using store::Census;
  const auto endpoint = net::Endpoint::checked(host, port);
  const Deadline deadline(store::kRollCallTime);
  std::string why;
  const auto client = net::Client::connect(
      std::make_shared<net::Loop>(), store::launcher_store(endpoint).value_or(endpoint),
      store::client_options(options.token.value_or(env::token())), deadline, why);
  if (!client) throw RendezvousError(store::unreachable(endpoint, deadline, why));
  const auto ask = [&](const auto&... request) {
    try {
      return client->call(encode(request...), Deadline(5 * store::kRollCallTime));
    } catch (const net::Client::Disconnected& gone) {
      throw PeerLostError(
          fmt::format("the store at {} is gone: {}", endpoint.describe(), gone.what()));
    }
  };

  const auto question = options.history ? store::Question::History : store::Question::Status;
  std::map<std::uint64_t, std::map<int, std::string>> answers;
  for (const Census& census : decode<std::vector<Census>>(ask(store::Topic::Census))) {
    answers[census.job] = store::decode_notes(ask(store::Topic::Survey, census.job, question));
  }
  // Again, so that a rank that has left meanwhile is not taken for a silent one.
  std::vector<JobStatus> jobs;
  for (const Census& census : decode<std::vector<Census>>(ask(store::Topic::Census))) {
    if (census.job == 0 || answers.contains(census.job)) {
      jobs.push_back(store::combine(census, answers[census.job]));
    }
  }
  return jobs;
}

}  // namespace rankwise
