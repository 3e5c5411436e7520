#include "coordinator/waiting_list.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"

namespace rankwise::coordinator {

void WaitingList::add(Joiner newcomer) {
  const JoinRequest& request = newcomer.request;
  const auto require_same = [&](const char* setting, std::string_view own, std::string_view jobs,
                                std::string_view advice = {}) {
    if (own == jobs) return;
    throw RendezvousError(
        fmt::format("this process cannot join: its {} is {}, and the job's is {}{}", setting, own,
                    jobs, advice));
  };
  require_same("rankwise version", request.version, settings_.version);
  if (!request.job.empty() && !settings_.job.empty()) {
    require_same("job id", request.job, settings_.job,
                 ". To join from another launch, give both the same RANKWISE_JOB_ID.");
  }
  if (request.backend != "auto") require_same("backend", request.backend, settings_.backend);
  require_same("RANKWISE_ENCRYPT", request.encrypt ? "1" : "0", settings_.encrypt ? "1" : "0");
  if (quorum_.rosters().next_rank + std::ssize(waiting_) >= env::kMaxWorldSize) {
    throw RendezvousError(fmt::format("the job has used all its {} ranks", env::kMaxWorldSize));
  }
  waiting_.push_back(std::move(newcomer));
  if (waiting_.size() == 1) announce();
}

bool WaitingList::holds(const net::Peer& peer) const {
  return std::ranges::count(waiting_, &peer, &Joiner::peer) > 0;
}

void WaitingList::cancel(const net::Peer& peer, std::uint32_t id) {
  const auto found = std::ranges::find(waiting_, &peer, &Joiner::peer);
  if (found == waiting_.end() || found->id != id) return;
  found->peer->reject(id,
                      {Failure::Timeout, "the job is there, but its ranks did not call grow()"});
  forget(peer);
}

void WaitingList::forget(const net::Peer& peer) {
  const auto erased =
      std::erase_if(waiting_, [&](const Joiner& each) { return each.peer == &peer; });
  if (erased > 0 && waiting_.empty()) announce();
}

void WaitingList::reject_all(const Failure& failure) {
  for (const Joiner& each : std::exchange(waiting_, {})) each.peer->reject(each.id, failure);
}

void WaitingList::admit(const std::string& group, std::uint32_t epoch, std::vector<int>& ranks) {
  if (waiting_.empty()) return;
  std::vector<Joiner> admitted = std::exchange(waiting_, {});
  announce();
  // Ranks that share a host are neighbours, which makes views short and rings fast.
  std::vector<std::string> hosts;
  hosts.reserve(admitted.size());
  for (const Joiner& each : admitted) hosts.push_back(each.request.host);
  std::ranges::stable_sort(admitted, {}, [&](const Joiner& each) {
    return std::ranges::find(hosts, each.request.host) - hosts.begin();
  });
  for (Joiner& each : admitted) {
    ranks.push_back(each.request.rank = quorum_.take_rank());
    members_.add(each.request.rank, *each.peer, each.request);
  }
  quorum_.refresh();
  const JobInfo job{quorum_.rosters().nonce, members_.view_of(epoch, ranks), members_.host_rank(),
                    Process::self(), members_.store_address()};
  for (const Joiner& each : admitted) {
    each.peer->reply(
        each.id, encode(Admittance{job, each.request.rank, static_cast<int>(admitted.size()), group,
                                   quorum_.term(), settings_.backend, settings_.job}));
  }
}

void WaitingList::announce() const {
  members_.send_to_all({{Event::Newcomers, "", {}, {}, encode(!waiting_.empty())}});
}

}  // namespace rankwise::coordinator
