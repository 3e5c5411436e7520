#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

void StepBarrier::wait_for(int peer, const Signature& call) {
  int quick_polls = oversubscribed_ ? 1 : 16;  // A lap would delay these.
  // It waits for the later ranks too, so that the timeout covers the whole step.
  const auto all_arrived = [&] {
    if (--quick_polls < 0) timestamp_hook_.stamp();
    while (peer < size_ && poll(peer)) ++peer;
    return peer == size_;
  };
  Stall stall;
  event_count_.wait(oversubscribed_, all_arrived,
                    [&] { monitor_.stalled(stall, call, [this] { return pending_ranks(); }); });
}

bool StepBarrier::climb(const Signature& call) {
  return tree_.arrive(step_, [&](int rank) { return header(rank, step_).signature != call; });
}

bool StepBarrier::await_tree(const Signature& call) {
  // A rank may die or stop between raising its flag and doing its part in the tree. It is not
  // absent, so nobody would be blamed. A wait that has stalled goes by the flags too.
  int peer = 0;
  bool stalled = false;
  const auto ended = [&] {
    timestamp_hook_.stamp();
    if (tree_.ended(step_)) return true;
    while (stalled && peer < size_ && arrived(peer)) ++peer;
    return peer == size_;
  };
  Stall stall;
  event_count_.wait(oversubscribed_, ended, [&] {
    stalled = true;
    monitor_.stalled(stall, call, [this] { return pending_ranks(); });
  });
  return tree_.ended(step_) ? tree_.agreed(step_) : read_all(call);
}

std::vector<PendingRank> StepBarrier::pending_ranks() const {
  std::vector<PendingRank> absent;
  for (int rank = 0; rank < size_; ++rank) {
    // Read first: if the rank has still not arrived afterwards, it was not writing this header.
    const Signature last = header(rank, step_ - 1).signature;
    if (arrived(rank)) continue;
    absent.push_back({rank});
    if (step_ > 1) absent.back().last_call = last;
  }
  return absent;
}

void StepBarrier::compare_all() const {
  std::vector<Signature> calls(size_);
  for (int rank = 0; rank < size_; ++rank) calls[rank] = header(rank, step_).signature;
  monitor_.compare(calls);
}

}  // namespace rankwise::backends::shm
