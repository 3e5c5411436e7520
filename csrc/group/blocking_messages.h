#pragma once

// Valid messages on host memory, for which the caller's thread waits. A failure is thrown.

#include "group/group_impl.h"

namespace rankwise::group {

/// Returns the finished transfer.
TransferPtr run_transfer(GroupImpl& group, const Op& op);

/// These return the sender of a receive, or else -1. They need no Transfer if the peer is ready.
int run_message(GroupImpl& group, const Op& op);
int exchange_on_host(GroupImpl& group, Op send, const Op& receive);

}  // namespace rankwise::group
