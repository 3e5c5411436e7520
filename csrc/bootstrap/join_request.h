#pragma once

// What the first ranks of a job and its newcomers have in common.

#include "bootstrap/settings.h"
#include "coordinator/protocol.h"
#include "net/loop.h"

namespace rankwise::bootstrap {

coordinator::JoinRequest join_request_of(const Settings& settings);

/// Returns a loop for the job's connections.
std::shared_ptr<net::Loop> loop_for(const Settings& settings);

}  // namespace rankwise::bootstrap
