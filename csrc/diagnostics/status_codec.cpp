#include "diagnostics/status_codec.h"

namespace rankwise::diagnostics {
namespace {

using std::chrono::nanoseconds;

template <class State>
State checked_state(State state, State last) {
  if (state > last) throw Error("received a malformed status");
  return state;
}

GroupStatus read_group(Reader& in) {
  GroupStatus group{in.get<std::string>(), in.get<std::string>(), in.get<bool>(), {}};
  auto& [calls, bytes, share] = group.activity;
  in.read(group.backend, group.encrypts_arrays, calls, bytes, share);
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    group.calls.push_back(
        {in.get<std::uint64_t>(), in.get<std::string>(),
         checked_state(in.get<CallRecord::State>(), CallRecord::Failed), in.get<bool>(),
         in.get<int>(), std::chrono::system_clock::time_point(nanoseconds(in.get<std::int64_t>())),
         Seconds(in.get<double>())});
  }
  return group;
}

}  // namespace

std::string encode_status(const GroupStatus& group, std::size_t job_size) {
  constexpr std::size_t kCallsOfAllRanks = 200'000;
  const std::uint64_t count =
      std::min(group.calls.size(), std::max<std::size_t>(kCallsOfAllRanks / job_size, 4));
  Writer out;
  const auto& [calls, bytes, share] = group.activity;
  out.put(group.id, group.error, group.replaced, group.backend, group.encrypts_arrays);
  out.put(calls, bytes, share, count);
  for (const CallRecord& call : std::span(group.calls).last(count)) {
    const std::int64_t start = nanoseconds(call.start.time_since_epoch()).count();
    out.put(call.number, call.call, call.state, call.awaited, call.peer, start,
            call.duration.count());
  }
  return out.take();
}

JobStatus combine(const coordinator::JobSnapshot& snapshot, const coordinator::Payloads& answers) {
  JobStatus job;
  for (const auto& [state, process, rank] : snapshot.members) {
    job.push_back({rank, checked_state(state, RankStatus::Missing), process.host, process.pid, {}});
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
