#pragma once

#include <chrono>
#include <string_view>

#include "rankwise/export.h"

namespace rankwise {

/// Every timeout. Any std::chrono duration converts to it, and infinity means no limit.
using Seconds = std::chrono::duration<double>;

/// The version of the loaded library, such as "0.2.0".
RANKWISE_API std::string_view version();

/// The instruction set that reductions use here: "avx512", "avx2", "sse2" or "neon".
RANKWISE_API std::string_view simd_level();

/// Installs a function that a waiting caller runs about every 50 ms. To end the wait, it throws:
/// the exception reaches the caller, and the group that was waiting fails with AbortedError.
RANKWISE_API void set_interrupt_check(void (*check)());

}  // namespace rankwise
