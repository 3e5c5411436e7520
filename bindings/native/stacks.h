#pragma once

#include <string>

namespace rankwise::python {

/// Returns the innermost line of the user's code on this thread's stack, or nothing. It needs the
/// GIL.
std::string current_user_line();

}  // namespace rankwise::python
