#pragma once

#include "coordinator/beacon.h"

namespace rankwise::coordinator {

/// Asks the beacons on all those hosts at once where the coordinator is, preferring a job with the
/// id `job`. Returns nothing and sets `why` if none answers. Throws RendezvousError if the secret
/// is refused, or if several jobs answer.
std::optional<Location> find_coordinator(const std::shared_ptr<net::Loop>& loop,
                                         const std::vector<std::string>& hosts,
                                         const BeaconAddress& address, const std::string& job,
                                         std::string& why);

}  // namespace rankwise::coordinator
