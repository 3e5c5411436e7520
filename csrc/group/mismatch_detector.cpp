// How Health learns that ranks disagree about a collective: by their signatures, or because some of
// them refused it. A refused call uses up its number, so a rank that goes on is seen to be ahead.

#include <algorithm>

#include "group/error_state.h"
#include "group/error_messages.h"

namespace rankwise::group {
namespace {

/// A reason travels by way of the store, so it may come a little after its rank's next call.
constexpr Seconds kTimeForReasons{2};

}  // namespace

void Health::refuse(std::uint32_t sequence, std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (!coordinator_ || identity_.size() == 1) return;
  coordinator_->publish({store::Notice::Refused, identity_.id, {}, {}, encode(sequence, reason)});
}

void Health::hear_refusal_locked(const store::Notice& notice) {
  Reader in(notice.text);
  const auto sequence = in.get<std::uint32_t>();
  const auto reason = in.get<std::string>();
  Refusals& refusals = refusals_[sequence];
  for (const int rank : notice.ranks) {
    const auto member = local_ranks_.find(rank);
    if (member != local_ranks_.end()) refusals[member->second] = reason;
  }
  if (std::ssize(refusals) == identity_.size()) refusals_.erase(sequence);
  if (wake_) wake_();
}

Health::Refusals Health::refusals(std::uint32_t sequence) const {
  const std::lock_guard lock(mutex_);
  const auto found = refusals_.find(sequence);
  return found != refusals_.end() ? found->second : Refusals{};
}

void Health::compare(std::span<const backends::Signature> calls) {
  if (backends::are_compatible(calls)) return;
  const backends::Signature earliest = std::ranges::min(calls, [](const auto& a, const auto& b) {
    return static_cast<std::int32_t>(a.sequence - b.sequence) < 0;
  });
  Refusals ahead;
  for (int rank = 0; rank < identity_.size(); ++rank) {
    if (calls[rank].sequence != earliest.sequence) ahead[rank] = "its reason is not known";
  }
  if (ahead.empty()) fail(report_mismatch(*this, calls)).raise();

  const NoInterruptScope uninterrupted;
  poll_until(Deadline(kTimeForReasons),
             [&] { return failed() || refusals(earliest.sequence).size() >= ahead.size(); });
  for (auto& [rank, reason] : refusals(earliest.sequence)) ahead[rank] = std::move(reason);
  fail(report_refusal(*this, earliest, ahead)).raise();
}

}  // namespace rankwise::group
