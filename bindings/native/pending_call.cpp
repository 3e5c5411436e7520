#include "pending_call.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "completion_queue.h"

namespace rankwise::python {
namespace {

/// Calls in flight that nobody refers to. The GIL guards it.
class Orphans {
 public:
  /// Never destroyed: its arrays cannot be released after the interpreter has gone.
  static Orphans& get() {
    static auto* const orphans = new Orphans();
    return *orphans;
  }

  void adopt(std::unique_ptr<Call> call, Work work) {
    calls_.emplace_back(std::move(call), std::move(work));
  }

  /// Its cost is constant on average, however many there are.
  void release_finished() {
    if (++visits_ * kCallsPerVisit < calls_.size()) return;
    visits_ = 0;
    const auto running = [](const auto& call) { return !call.second.done(); };
    const auto finished = std::partition(calls_.begin(), calls_.end(), running);
    // Releasing an array can run Python code that comes back here, so the list is settled first.
    const Calls gone(std::make_move_iterator(finished), std::make_move_iterator(calls_.end()));
    calls_.erase(finished, calls_.end());
  }

 private:
  using Calls = std::vector<std::pair<std::unique_ptr<Call>, Work>>;
  static constexpr std::size_t kCallsPerVisit = 16;

  Calls calls_;
  std::size_t visits_ = 0;
};

}  // namespace

PendingCall::PendingCall(py::object group, std::unique_ptr<Call> call, Work work)
    : group_(std::move(group)), call_(std::move(call)), work_(std::move(work)) {
  Orphans::get().release_finished();
}

PendingCall::~PendingCall() {
  if (!work_.done()) Orphans::get().adopt(std::move(call_), std::move(work_));
}

void PendingCall::wait(std::optional<double> timeout) const {
  work_.wait(std::optional<Seconds>(timeout));
}

py::object PendingCall::take_result() {
  if (!call_ || !work_.done()) throw py::value_error("the call has no result to take");
  return std::exchange(call_, nullptr)->take_result(work_.wait());
}

void bind_pending(py::module_& module) {
  py::class_<PendingCall>(module, "PendingCall")
      .def("wait", &PendingCall::wait, Unlocked())
      .def(
          "wait_on",
          [](const PendingCall& pending, std::uintptr_t stream, std::optional<double> timeout) {
            return pending.work().wait_on(reinterpret_cast<void*>(stream),
                                          std::optional<Seconds>(timeout));
          },
          Unlocked())
      .def(
          "cancel", [](const PendingCall& pending) { return pending.work().cancel(); }, Unlocked())
      .def("take_result", &PendingCall::take_result)
      .def("report_to",
           [](const PendingCall& pending, CompletionQueue& finished, std::uint64_t ticket) {
             pending.work().add_done_callback(finished.reporter(ticket));
           })
      .def("done", [](const PendingCall& pending) { return pending.work().done(); });

  // Never deleted: a library thread may report to it at any time.
  py::class_<CompletionQueue, std::unique_ptr<CompletionQueue, py::nodelete>>(module,
                                                                              "CompletionQueue")
      .def(py::init())
      .def("take", &CompletionQueue::take, Unlocked());
}

}  // namespace rankwise::python
