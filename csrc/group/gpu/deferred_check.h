#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "group/completion.h"
#include "group/group_context.h"

namespace rankwise::group {

/// The signature check of a collective that is already on its way to a GPU. The ranks compare it on
/// the CPU, at its place in the group's order.
struct DeferredCheck : Completion {
  static constexpr std::size_t kMaxBatch = 256;

  Signature signature;                   ///< It gets its sequence number before `agreed` is set.
  std::atomic<std::uint64_t> number{0};  ///< Its number in the FlightRecorder.
  const std::uint64_t made = ticks();
  Seconds timeout{};  ///< As in Op.
  /// In an uneven call, these are the bytes that this rank sends to each rank and receives from
  /// each.
  std::vector<std::uint64_t> outgoing;
  std::vector<std::uint64_t> incoming;
  std::vector<std::uint64_t> expected;  ///< What `incoming` must be, if the caller knows.
  std::atomic<bool> agreed{false};
};

using DeferredCheckPtr = std::shared_ptr<DeferredCheck>;

/// Numbers consecutive calls from `number` on. It compares the first with the other ranks', and
/// with it as many more as all ranks have, so a slow network need not keep up with the GPUs call by
/// call. Returns how many it has dealt with, which is at least one. A mismatch fails the group.
std::size_t compare_batch(std::span<const DeferredCheckPtr> calls, std::uint64_t number,
                          Backend& backend, GroupContext& context);

}  // namespace rankwise::group
