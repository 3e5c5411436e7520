#pragma once

// How the types of rankwise/status.h travel, from the ranks by way of the server to whoever asks.

#include <map>
#include <string>
#include <vector>

#include "coordinator/protocol.h"
#include "rankwise/status.h"

namespace rankwise::diagnostics {

/// Encodes one group's part of a rank's answer. All ranks' answers travel in one frame, so in a
/// large job it keeps only the latest calls.
std::string encode_status(const GroupStatus& group, std::size_t job_size);

JobStatus combine(const coordinator::JobSnapshot& snapshot, const coordinator::Payloads& answers);

}  // namespace rankwise::diagnostics
