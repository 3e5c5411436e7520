#pragma once

#include <cstdint>

#include "base/ticks.h"

namespace rankwise::backends {

/// Lets the backend call back into the group while it waits for a peer, so that a small call is
/// recorded during that idle time. Recording before and after the call would add a tenth to its
/// time.
class TimestampHook {
 public:
  /// It is told of the first stamp.
  struct Listener {
    virtual void began(std::uint64_t when) = 0;

   protected:
    ~Listener() = default;
  };

  void arm(Listener& listener) {
    listener_ = &listener;
    last_ = 0;
  }

  /// Reads the clock, if the hook is armed.
  void stamp() {
    if (listener_ == nullptr) return;
    const std::uint64_t now = ticks();
    if (last_ == 0) listener_->began(now);
    last_ = now;
  }

  /// Returns the time of the last stamp.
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
