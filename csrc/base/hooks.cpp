#include "base/hooks.h"

namespace rankwise {

void detail::set_stack_reader(const StackReader* reader) { hooks::stack_reader = reader; }
void detail::set_call_hook(void (*hook)()) { hooks::call_hook = hook; }

std::vector<std::string> hooks::stack_of(pthread_t thread) {
  const detail::StackReader* const reader = stack_reader;
  return reader != nullptr ? reader->stack(thread) : std::vector<std::string>{};
}

std::string hooks::user_line_of(pthread_t thread) {
  const detail::StackReader* const reader = stack_reader;
  return reader != nullptr ? reader->user_line(thread) : "";
}

}  // namespace rankwise
