#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "base/ticks.h"
#include "group/completion.h"

namespace rankwise::group {

/// A collective that is already on its way to a GPU. At its place in the group's order, the ranks
/// compare it on the CPU.
struct DeferredCheck : Completion {
  using Completion::Completion;

  backends::Signature signature;         ///< It gets its sequence number before `agreed` is set.
  std::atomic<std::uint64_t> number{0};  ///< In the FlightRecorder.
  const std::uint64_t made = ticks();
  /// For an uneven call: the bytes that this rank has for each rank, and those that each has for
  /// it.
  std::vector<std::uint64_t> outgoing;
  std::vector<std::uint64_t> incoming;
  std::atomic<bool> agreed{false};
};

/// Compares the first of consecutive numbered calls with the other ranks', and with it as many more
/// as all ranks have. So a slow network need not keep up with the GPUs call by call. Returns how
/// many agree, or throws for a mismatch in the first.
std::size_t compare(std::span<const std::shared_ptr<DeferredCheck>> calls, backends::Backend& backend);

}  // namespace rankwise::group
