#pragma once

#include "backends/hierarchical/stages.h"
#include "backends/interface/scratch.h"
#include "backends/network/peer_table.h"

namespace rankwise::backends::hierarchical {

/// Runs a Broadcast, an AllGather or a reduction that suits Stripes, and on which all ranks have
/// agreed. The ranks of a host share its network traffic, and each byte reaches a host once.
void run_striped(const Collective& call, Stages& stages, network::PeerTable& peer_table,
                 Scratch& scratch);

}  // namespace rankwise::backends::hierarchical
