#pragma once

// The library's side of rankwise/detail/hooks.h.

#include <atomic>

#include "rankwise/detail/hooks.h"

namespace rankwise::hooks {

inline std::atomic<const detail::StackReader*> stack_reader{nullptr};
inline std::atomic<void (*)()> call_hook{nullptr};

inline void before_call() {
  if (auto* const hook = call_hook.load(std::memory_order_relaxed)) [[unlikely]]
    hook();
}

std::vector<std::string> stack_of(pthread_t thread);
std::string user_line_of(pthread_t thread);

}  // namespace rankwise::hooks
