#pragma once

#include "backends/interface/signature.h"
#include "group/health.h"
#include "rankwise/op.h"

namespace rankwise::group {

inline bool is_message(OpKind kind) { return kind >= OpKind::Send; }

/// Throws std::invalid_argument unless this rank may make the call. Returns what the ranks must
/// agree on, without a sequence number.
backends::Signature check_collective(const Op& op, const Identity& group);

/// Throws std::invalid_argument unless `op` is a send or receive that this rank may make.
void check_message(const Op& op, const Identity& group);

/// Throws std::invalid_argument unless `rank`, the argument called `what`, is in the group.
void check_rank(std::string_view what, int rank, const Identity& group);

}  // namespace rankwise::group
