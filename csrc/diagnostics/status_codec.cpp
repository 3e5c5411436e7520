#include "diagnostics/status_codec.h"

namespace rankwise::diagnostics {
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

JobSnapshot::Member JobSnapshot::Member::read(Reader& in) {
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

JobStatus combine(const JobSnapshot& census, const std::map<int, std::string>& answers) {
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

}  // namespace rankwise::diagnostics
