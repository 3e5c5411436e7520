#pragma once

#include <atomic>
#include <memory>

#include "group/error_state.h"
#include "diagnostics/flight_recorder.h"

namespace rankwise::group {

/// Tells whoever asks through the store what a group is doing. It answers on the network thread, so
/// it works whatever the program's threads are waiting for.
class Witness final : private store::Membership::Listener {
 public:
  Witness(const Health& health, const Journal& journal, const std::atomic<bool>& replaced,
          std::shared_ptr<store::Membership> membership);
  ~Witness() override { leave(); }

  GroupStatus status(bool brief) const;

  /// Lets go of the store. One thread at a time may call it.
  void leave();

 private:
  void hear(const store::Notice&) override {}
  std::string answer(store::Question question, const std::string& group) const override;

  const Health& health_;
  const Journal& journal_;
  const std::atomic<bool>& replaced_;
  std::size_t most_calls_;
  std::shared_ptr<store::Membership> membership_;
};

}  // namespace rankwise::group
