#pragma once

#include "group/error_state.h"

namespace rankwise::group {

/// Fails the group, and says which ranks are to blame, when a backend has found that the signatures
/// of a collective differ or when only some ranks have refused it. A refused call uses up its
/// number, so a rank that goes on is seen to be ahead.
class MismatchReporter {
 public:
  /// The ranks that refused one collective, and their reasons.
  using Refusals = std::map<int, std::string>;

  MismatchReporter(const GroupClient& client, ErrorState& errors)
      : client_(client), errors_(errors) {}

  /// Takes each rank's signature, and throws unless they are compatible.
  void compare(std::span<const Signature> calls);
  /// Throws if some rank is known to have refused the call.
  void require_not_refused(const Signature& call);

  /// Tells the peers that this rank has skipped the collective with that number.
  void publish_refusal(std::uint32_t sequence, std::string_view reason);
  void on_refusal(const Event& event);

 private:
  Refusals refusals(std::uint32_t sequence) const;

  const GroupClient& client_;
  ErrorState& errors_;
  mutable std::mutex mutex_;
  std::map<std::uint32_t, Refusals>
      refusals_;  ///< A call is erased once all ranks have refused it.
};

}  // namespace rankwise::group
