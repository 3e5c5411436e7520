#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "group/completion.h"
#include "group/group_context.h"

namespace rankwise::group {

/// A collective that is already on its way to a GPU. At its place in the group's order, the ranks
/// compare it on the CPU.
struct DeferredCheck : Completion {
  static constexpr std::size_t kMaxBatch = 256;

  backends::Signature signature;         ///< It gets its sequence number before `agreed` is set.
  std::atomic<std::uint64_t> number{0};  ///< In the FlightRecorder.
  const std::uint64_t made = ticks();
  Seconds timeout{};  ///< As in Op.
  /// For an uneven call: the bytes that this rank has for each rank, and those that each has for
  /// it.
  std::vector<std::uint64_t> outgoing;
  std::vector<std::uint64_t> incoming;
  std::atomic<bool> agreed{false};
};

using DeferredCheckPtr = std::shared_ptr<DeferredCheck>;

/// Numbers consecutive calls from `number` on. It compares the first with the other ranks', and
/// with it as many more as all ranks have, so a slow network need not keep up with the GPUs call by
/// call. Returns how many it has dealt with, which is at least one. A mismatch fails the group.
std::size_t compare_batch(std::span<const DeferredCheckPtr> calls, std::uint64_t number,
                          backends::Backend& backend, GroupContext& context);

}  // namespace rankwise::group
