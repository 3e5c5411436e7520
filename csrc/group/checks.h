#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "group/identity.h"
#include "rankwise/op.h"

namespace rankwise::group {

/// The reason for a refusal or an abort is cut to this length before it is sent to other ranks.
inline constexpr std::size_t kMaxReasonBytes = 4096;

inline bool is_message(OpKind kind) { return kind >= OpKind::Send; }

/// Throws for a call that this rank cannot make. `problem` is a format for the arguments.
template <class Exception = std::invalid_argument, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Op& op, std::string_view problem,
                                                   Args... args) {
  throw Exception(fmt::format("{}: {}", to_string(op.kind),
                              fmt::vformat(problem, fmt::make_format_args(args...))));
}

inline bool is_on_gpu(const Op& op) {
  const auto on_gpu = [](const auto& buffer) { return buffer.gpu.device >= 0; };
  return on_gpu(op.input) || on_gpu(op.output) || std::ranges::any_of(op.parts, on_gpu);
}

/// Returns where a GPU call's buffers lie. Throws std::invalid_argument unless they all lie in one
/// place.
Gpu check_placement(const Op& op);

/// Throws std::invalid_argument unless this rank may make the call. Returns what the ranks must
/// agree on, without a sequence number.
Signature check_collective(const Op& op, const Identity& group);

/// Throws std::invalid_argument unless `op` is a send or receive that this rank may make.
void check_message(const Op& op, const Identity& group);

/// The same for the two sides of a sendrecv.
void check_exchange(const Op& send, const Op& receive, const Identity& group);

/// Throws std::invalid_argument unless `rank`, the argument called `what`, is in the group.
void check_rank(std::string_view what, int rank, const Identity& group);

}  // namespace rankwise::group
