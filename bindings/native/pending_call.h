#pragma once

#include <rankwise/work.h>

#include <memory>

#include "call.h"

namespace rankwise::python {

/// A call that was started. Its arrays live until it has finished, even if this object does not.
class PendingCall {
 public:
  /// Holding `group` keeps it from closing under the call.
  PendingCall(py::object group, std::unique_ptr<Call> call, Work work);
  PendingCall(const PendingCall&) = delete;
  PendingCall& operator=(const PendingCall&) = delete;
  ~PendingCall();

  const Work& work() const { return work_; }

  void wait(std::optional<double> timeout) const;

  /// Once, after a wait has succeeded. It lets go of the arrays.
  py::object take_result();

 private:
  py::object group_;
  std::unique_ptr<Call> call_;
  Work work_;
};

void bind_pending(py::module_& module);

}  // namespace rankwise::python
