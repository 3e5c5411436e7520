#pragma once

// The wording of the errors that compare ranks.

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "group/health.h"

namespace rankwise::group {

/// "call #212, barrier(),"
std::string numbered(const backends::Signature& call);

/// Rows of a rank's name and its call, in two indented columns. Each row starts a line.
std::string table(const std::vector<std::pair<std::string, std::string>>& rows);

/// It blames all but the largest set of ranks that agree; on a tie, the one with the lowest rank.
Failure report_mismatch(const Health& health, std::span<const backends::Signature> calls);

/// The message continues "has waited 60 s in ".
Failure report_absence(const Health& health, const backends::Signature& call,
                       const std::vector<backends::Absentee>& absentees);

}  // namespace rankwise::group
