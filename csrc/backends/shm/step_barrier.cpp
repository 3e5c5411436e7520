#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

StepBarrier::StepBarrier(int rank, std::span<const detail::Locality> localities,
                         const Memory& memory, Monitor& monitor, WaitMode wait_mode)
    : rank_(rank),
      size_(static_cast<int>(localities.size())),
      wait_mode_(wait_mode),
      passes_slots_(size_ == 2 ||
                    std::ranges::all_of(localities,
                                        [&](const detail::Locality& each) {
                                          return each.domains[each.NumaNode] ==
                                                 localities.front().domains[each.NumaNode];
                                        })),
      headers_(memory.headers),
      tree_(rank, localities, memory.nodes),
      buffers_{memory.buffers, {memory.buffers.first + kBufferBytes, memory.buffers.stride, size_}},
      event_count_(memory.event_count),
      monitor_(monitor),
      scratch_(size_) {}

void StepBarrier::wait_for(int peer, const Signature& call) {
  // Poll a few times before reading the clock, which adds latency.
  int quick_polls = wait_mode_ == WaitMode::Yield ? 1 : 16;
  // It waits for the later ranks too, so that the timeout covers the whole step.
  const auto all_arrived = [&] {
    if (--quick_polls < 0) timestamp_hook_.stamp();
    while (peer < size_ && poll(peer)) ++peer;
    return peer == size_;
  };
  Stall stall;
  event_count_.wait(wait_mode_, all_arrived,
                    [&] { monitor_.stalled(stall, call, [this] { return pending_ranks(); }); });
}

bool StepBarrier::climb(const Signature& call, const Slots& values, std::size_t bytes) {
  const auto differs = [&](int rank) { return header(rank, step_).signature != call; };
  return tree_.arrive(step_, differs, values, bytes);
}

void StepBarrier::end_tree() {
  tree_.end(step_);
  event_count_.notify();
}

/// One rank combines all the values, since partial results would change the order of a sum.
const std::byte* StepBarrier::step_reducing(const Collective& call, const Slots& inputs) {
  raise_flag(call.signature);
  if (climb(call.signature, inputs, call.bytes)) {
    if (tree_.agreed(step_)) {
      for (int rank = 0; rank < size_; ++rank)
        scratch_[rank] = tree_.value(rank, step_, call.bytes);
      call.arithmetic.apply(scratch_, {tree_.result(step_), call.bytes});
    }
    end_tree();
  }
  if (await_tree(call.signature) && tree_.agreed(step_)) return tree_.result(step_);
  if (!read_all(call.signature)) compare_all();
  return nullptr;
}

bool StepBarrier::await_tree(const Signature& call) {
  // A rank may die or stop between raising its flag and doing its part in the tree. It would not
  // count as pending, so nobody would be blamed. A wait that has stalled therefore reads the flags
  // too.
  int peer = 0;
  bool stalled = false;
  const auto ended = [&] {
    timestamp_hook_.stamp();
    if (tree_.ended(step_)) return true;
    while (stalled && peer < size_ && arrived(peer)) ++peer;
    return peer == size_;
  };
  Stall stall;
  event_count_.wait(wait_mode_, ended, [&] {
    stalled = true;
    monitor_.stalled(stall, call, [this] { return pending_ranks(); });
  });
  return tree_.ended(step_);
}

void StepBarrier::poll_for(int peer, const Signature& call, const std::function<bool()>& done) {
  Stall stall;
  poll_until(Deadline::never(), [&] {
    if (done()) return true;
    monitor_.stalled(stall, call, [peer] { return std::vector<PendingRank>{{peer}}; });
    return false;
  });
}

std::vector<PendingRank> StepBarrier::pending_ranks() const {
  std::vector<PendingRank> absent;
  for (int rank = 0; rank < size_; ++rank) {
    // This is read first. If the rank has still not arrived afterwards, it was not writing this
    // header.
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
