#pragma once

#include <cstdint>

#include "base/ticks.h"

namespace rankwise::backends {

/// Lets a small call be recorded while its flag is on its way to a peer. Doing that before and
/// after would add a tenth to its time.
class TimestampHook {
 public:
  /// Hears of the first lap.
  struct Listener {
    virtual void began(std::uint64_t when) = 0;

   protected:
    ~Listener() = default;
  };

  void arm(Listener& listener) {
    listener_ = &listener;
    last_ = 0;
  }

  /// Does nothing unless armed.
  void stamp() {
    if (listener_ == nullptr) return;
    const std::uint64_t now = ticks();
    if (last_ == 0) listener_->began(now);
    last_ = now;
  }

  /// Returns the last lap.
  std::uint64_t stop() {
    if (last_ == 0) stamp();
    listener_ = nullptr;
    return last_;
  }

 private:
  Listener* listener_ = nullptr;
  std::uint64_t last_ = 0;
};

}  // namespace rankwise::backends
