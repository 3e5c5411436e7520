#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "rankwise/runtime.h"

namespace rankwise::test {

/// For waits that should end at once. Only a hang reaches it, however loaded the machine is.
inline constexpr Seconds kPatience{60};
/// For waits that are meant to time out.
inline constexpr Seconds kMoment{0.05};

/// Returns the exception that `action` throws. Any other outcome fails the test.
template <class Exception, class Action>
Exception thrown(Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error;
  }
  throw std::logic_error("the call was expected to throw, and returned");
}

inline testing::AssertionResult says(std::string_view text,
                                     std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

/// Whether `action` throws an `Exception` whose message holds all of `parts`.
template <class Exception, class Action>
testing::AssertionResult fails(Action action, std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Exception& error) {
    return says(error.what(), parts);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Sets an environment variable, or with null unsets it, until the end of the scope.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    assign(value);
  }
  ~Variable() { assign(before_ ? before_->c_str() : nullptr); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  void assign(const char* value) const {
    EXPECT_EQ(value != nullptr ? setenv(name_, value, 1) : unsetenv(name_), 0);
  }

  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace rankwise::test
