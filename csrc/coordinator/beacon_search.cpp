#include "coordinator/beacon_search.h"

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/connect.h"

namespace rankwise::coordinator {
namespace {

constexpr Seconds kAnswerTime{2};
/// Once one beacon has answered, a host that is down must not cost more than this.
constexpr Seconds kTimeForOthers{0.01};

struct Call {
  std::string host;
  std::unique_ptr<net::Client> client;
};

void await_answers(const std::vector<Call>& calls) {
  std::optional<Deadline> for_others;
  poll_until(Deadline(kAnswerTime), [&] {
    bool all_settled = true;
    for (const Call& call : calls) {
      const bool is_open = call.client->is_open();
      if (is_open && !for_others) for_others.emplace(kTimeForOthers);
      all_settled &= is_open || call.client->close_info();
    }
    return all_settled || (for_others && for_others->passed());
  });
}

std::optional<Location> ask(const Call& call) {
  try {
    auto location =
        decode<Location>(call.client->call(encode(Topic::Locate), Deadline(kAnswerTime)));
    if (location.coordinator.is_loopback()) location.coordinator.host = call.host;
    return location;
  } catch (const net::Client::Disconnected&) {
    return std::nullopt;
  } catch (const TimeoutError&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Location> find_coordinator(const std::shared_ptr<net::Loop>& loop,
                                         const std::vector<std::string>& hosts,
                                         const BeaconAddress& address, const std::string& job,
                                         std::string& why) {
  why = "no rank of such a job answers there";
  std::vector<Call> calls;
  for (const std::string& name : hosts) {
    for (const std::string& host : net::addresses_of(name, why)) {
      for (const int port : address.ports) {
        auto client = net::Client::start(loop, {host, port}, client_options(address.key));
        if (client) calls.push_back({host, std::move(client)});
      }
    }
  }
  await_answers(calls);

  std::vector<Location> found;
  for (const Call& call : calls) {
    if (!call.client->is_open()) continue;
    if (auto location = ask(call)) found.push_back(std::move(*location));
  }
  if (found.empty()) {
    for (const Call& call : calls) {
      if (const auto end = call.client->close_info(); end && end->wrong_secret) {
        throw net::WrongSecret(fmt::format("cannot join the job on {}: {}. {}", call.host,
                                           end->reason, net::advise_on_secret(call.host)));
      }
    }
    return std::nullopt;
  }
  // If no job has the id, the coordinator says so.
  const auto is_other = [&](const Location& each) { return !job.empty() && each.job != job; };
  if (!std::ranges::all_of(found, is_other)) std::erase_if(found, is_other);
  for (const Location& other : found) {
    if (other.origin == found.front().origin) continue;
    throw RendezvousError(fmt::format(
        "two jobs with this MASTER_PORT have ranks there: one began at ({}), the other at ({}). "
        "Name a host that only one of them uses, or give each job its own RANKWISE_JOB_ID.",
        found.front().origin.describe(), other.origin.describe()));
  }
  return found.front();
}

}  // namespace rankwise::coordinator
