#pragma once

#include <dlfcn.h>

#include <string>

#include "rankwise/error.h"

namespace rankwise::gpu {

/// Converts to a pointer to the library's function of that name.
struct Symbol {
  void* library;
  const char* name;

  template <class Function>
  operator Function*() const {
    void* const found = dlsym(library, name);
    if (found == nullptr) throw Error(std::string("a GPU library is too old: ") + dlerror());
    return reinterpret_cast<Function*>(found);
  }
};

}  // namespace rankwise::gpu

/// Declares a member of a function table that has a `library`. The second macro expands those by
/// which a header picks a version, as from cuMemAlloc to cuMemAlloc_v2.
#define RANKWISE_FUNCTION(name) RANKWISE_EXPANDED_FUNCTION(name)
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RANKWISE_EXPANDED_FUNCTION(name) \
  decltype(&::name) name = gpu::Symbol { library, #name }
// NOLINTEND(bugprone-macro-parentheses)
