// The types of the lower layers that the group uses throughout.
#pragma once

#include "backends/interface/backend.h"
#include "coordinator/protocol.h"

namespace rankwise::group {

using backends::Backend, backends::Collective, backends::Signature, backends::PendingRank,
    backends::Stall;
using backends::Bytes, backends::bytes_of, backends::ConstBytes, backends::Envelope,
    backends::Packet;
using coordinator::Event, coordinator::Query, coordinator::RankRuns;

}  // namespace rankwise::group
