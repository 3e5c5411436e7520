#pragma once

#include <atomic>
#include <memory>

#include "group/error_state.h"
#include "diagnostics/flight_recorder.h"

namespace rankwise::group {

/// Tells whoever asks through the store what a group is doing. It answers on the network thread, so
/// it works whatever the program's threads are waiting for.
class StatusResponder final : private store::CoordinatorClient::Listener {
 public:
  StatusResponder(const Health& health, const FlightRecorder& recorder, const std::atomic<bool>& replaced,
          std::shared_ptr<store::CoordinatorClient> coordinator);
  ~StatusResponder() override { leave(); }

  GroupStatus status(bool brief) const;

  /// Lets go of the store. One thread at a time may call it.
  void leave();

 private:
  void hear(const store::Notice&) override {}
  std::string answer(store::Query query, const std::string& group) const override;

  const Health& health_;
  const FlightRecorder& recorder_;
  const std::atomic<bool>& replaced_;
  std::size_t most_calls_;
  std::shared_ptr<store::CoordinatorClient> coordinator_;
};

}  // namespace rankwise::group
