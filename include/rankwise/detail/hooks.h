#pragma once

// What is in `detail` serves the Python module. It is not API, and may change in any release.

#include <pthread.h>

#include <string>
#include <vector>

#include "rankwise/export.h"

namespace rankwise::detail {

/// Tells where one of the program's threads is. It runs on a library thread, whatever the program
/// is doing, and returns nothing if it cannot tell.
struct StackReader {
  /// Returns a line for each frame, outermost first.
  std::vector<std::string> (*stack)(pthread_t thread);
  /// Returns the innermost frame of the user's own code, such as "train.py:12 in step".
  std::string (*user_line)(pthread_t thread);
};

/// `reader` must live for ever.
RANKWISE_API void set_stack_reader(const StackReader* reader);

/// Installs a function that runs on the caller's thread as each call on a group begins.
RANKWISE_API void set_call_hook(void (*hook)());

}  // namespace rankwise::detail
