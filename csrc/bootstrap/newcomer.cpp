#include "bootstrap/newcomer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "bootstrap/join_request.h"
#include "coordinator/beacon_search.h"
#include "coordinator/connect.h"

namespace rankwise::bootstrap {
namespace {

/// A host that is down must not use up the time of the next search.
constexpr Seconds kStoreAnswerTime{1};

/// Returns the store at MASTER_PORT if it answers. Its host need not have a rank, and so a beacon.
std::optional<coordinator::Location> find_store(const std::shared_ptr<net::Loop>& loop,
                                                const net::Endpoint& master, const net::Key& key) {
  const net::Endpoint store = coordinator::launcher_store(master).value_or(master);
  try {
    std::string why;
    if (net::Client::connect(loop, store, coordinator::client_options(key),
                             Deadline(kStoreAnswerTime), why)) {
      return coordinator::Location{store, {}, {}, {}};
    }
  } catch (const net::WrongSecret&) {
    throw;
  } catch (const RendezvousError&) {  // NOLINT(bugprone-empty-catch): torch's store may be there.
  }
  return std::nullopt;
}

}  // namespace

JobConnection join_running_job(const Settings& settings, const Deadline& deadline,
                               coordinator::Admittance& admittance) {
  const std::string secret = net::find_secret(settings.token);
  const net::Endpoint master{settings.job_hosts.front(), settings.master_port.value_or(0)};
  const auto beacons = coordinator::BeaconAddress::of(secret, settings.name, master.port);
  const coordinator::JoinRequest request = join_request_of(settings);
  const auto loop = loop_for(settings);
  JobConnection connection{master, nullptr, nullptr};
  std::string why;
  const auto attempt = [&] {
    auto found = coordinator::find_coordinator(loop, settings.job_hosts, beacons, request.job, why);
    if (!found && !settings.independent) found = find_store(loop, master, {secret});
    if (!found) return false;
    const net::Key key = net::Key::derive(secret, found->key_name);
    auto standby = connection.prepare(found->coordinator, key, found->key_name, beacons);
    standby.on_all_interfaces |= found->on_all_interfaces;
    *connection
         .discovery_fd = {};  // It is made on admission, which is how a launcher learns of that.
    connection.coordinator = coordinator::CoordinatorClient::join_running(
        loop, found->coordinator, key, request, deadline, why, standby, admittance);
    return connection.coordinator != nullptr;
  };
  if (poll_until(deadline, attempt)) return connection;
  throw RendezvousError(fmt::format(
      "this process was not admitted to the job at {}, port {}, within {:g} s: {}. It needs the "
      "address of a living host of the job, and the MASTER_PORT that the job was started with.",
      fmt::join(settings.job_hosts, ", "), master.port, deadline.timeout().count(), why));
}

}  // namespace rankwise::bootstrap
