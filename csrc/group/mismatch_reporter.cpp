#include "group/mismatch_reporter.h"

#include "group/error_messages.h"

namespace rankwise::group {

void MismatchReporter::compare(std::span<const Signature> calls) {
  if (backends::are_compatible(calls)) return;
  const Signature earliest = std::ranges::min(calls, [](const auto& a, const auto& b) {
    return static_cast<std::int32_t>(a.sequence - b.sequence) < 0;
  });
  Refusals ahead;
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    if (calls[rank].sequence != earliest.sequence) ahead[rank] = "its reason is not known";
  }
  if (ahead.empty()) errors_.fail(report_mismatch(client_, calls)).raise();

  // A reason travels through the coordinator, so it may arrive a little after its rank's next call.
  constexpr Seconds kTimeForReasons{2};
  const NoInterruptScope uninterrupted;
  poll_until(Deadline(kTimeForReasons), [&] {
    return errors_.failed() || refusals(earliest.sequence).size() >= ahead.size();
  });
  for (auto& [rank, reason] : refusals(earliest.sequence)) ahead[rank] = std::move(reason);
  errors_.fail(report_refusal(client_, earliest, ahead)).raise();
}

void MismatchReporter::require_not_refused(const Signature& call) {
  const Refusals refused = refusals(call.sequence);
  if (!refused.empty()) errors_.fail(report_refusal(client_, call, refused)).raise();
}

void MismatchReporter::publish_refusal(std::uint32_t sequence, std::string_view reason) {
  if (client_.identity().size() == 1) return;
  client_.publish(Event::Refused, std::nullopt, encode(sequence, reason));
}

void MismatchReporter::on_refusal(const Event& event) {
  Reader in(event.text);
  const auto sequence = in.get<std::uint32_t>();
  const auto reason = in.get<std::string>();
  std::unique_lock lock(mutex_);
  Refusals& refusals = refusals_[sequence];
  for (const int global : event.ranks) {
    if (const auto rank = client_.rank_of(global)) refusals[*rank] = reason;
  }
  if (std::ssize(refusals) == client_.identity().size()) refusals_.erase(sequence);
  lock.unlock();
  errors_.wake();
}

MismatchReporter::Refusals MismatchReporter::refusals(std::uint32_t sequence) const {
  const std::lock_guard lock(mutex_);
  const auto found = refusals_.find(sequence);
  return found != refusals_.end() ? found->second : Refusals{};
}

}  // namespace rankwise::group
