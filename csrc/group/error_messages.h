#pragma once

// The wording of the errors that compare ranks.

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "diagnostics/wait_graph.h"
#include "group/mismatch_reporter.h"
#include "group/p2p/matcher.h"
#include "rankwise/detail/tree.h"

namespace rankwise::group {

/// Returns a text such as "call #212, barrier(),".
std::string numbered(const Signature& call);

/// Rows of a rank's name and its call, in two indented columns. Each row starts a line.
std::string table(const std::vector<std::pair<std::string, std::string>>& rows);

/// It blames all but the largest set of ranks that agree, and a tie goes to the set with the lowest
/// rank. A flat array agrees with any shape.
Failure report_mismatch(const GroupClient& client, std::span<const Signature> calls);

/// For a message and its receive on this rank.
Failure report_mismatch(const GroupClient& client, const Matcher::Mismatch& mismatch);

/// For a call on trees, given each rank's nodes. It names the outermost paths that differ.
Failure report_mismatch(const GroupClient& client, const Signature& call,
                        std::span<const std::vector<detail::Tree::Node>> trees);

/// For a part of an uneven call, or a message, that this rank cannot take. `why` continues the
/// sentence.
Failure report_wrong_part(const GroupClient& client, std::string_view call, int sender,
                          std::size_t bytes, std::string_view why);

/// A sentence on the limit of short messages that have not been received.
std::string explain_window();

/// For a wait that needs `senders`, who have reached that limit.
Failure report_overrun(const GroupClient& client, const Transfer& transfer,
                       const std::vector<int>& senders);

/// `call` is what the ranks that did not refuse it made.
Failure report_refusal(const GroupClient& client, const Signature& call,
                       const MismatchReporter::Refusals& refusals);

/// Returns what follows the text of a timeout if the ranks that it names were waiting too.
/// `culprits` names the chain's ends, or its cycle.
std::string report_chain(const diagnostics::WaitGraph::Chain& chain, std::string_view culprits);

/// Returns lines that say where in the user's code those ranks are, or nothing.
std::string report_user_lines(const GroupClient& client, const std::vector<int>& global_ranks);

/// The message continues "has waited 60 s in ".
Failure report_absence(const GroupClient& client, const Signature& call,
                       const std::vector<PendingRank>& pending_ranks);

/// For ranks that did not come to a barrier while the group `id` was being set up.
Failure report_absence_in_set_up(const GroupClient& client, const std::vector<int>& ranks,
                                 std::string_view id, Seconds timeout);

}  // namespace rankwise::group
