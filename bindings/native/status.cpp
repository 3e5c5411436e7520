#include <rankwise/examine.h>
#include <rankwise/status.h>

#include <array>

#include "bind.h"
#include "errors.h"

namespace rankwise::python {

void bind_status(py::module_& module) {
  static constexpr std::array kCallStates = {"running", "done", "failed"};
  static constexpr std::array kRankStates = {"answered", "silent",  "left",
                                             "lost",     "joining", "missing"};
  py::class_<CallRecord>(module, "CallRecord")
      .def_readonly("number", &CallRecord::number)
      .def_readonly("call", &CallRecord::call)
      .def_readonly("awaited", &CallRecord::awaited)
      .def_readonly("peer", &CallRecord::peer)
      .def_property_readonly("state", [](const CallRecord& it) { return kCallStates[it.state]; })
      .def_property_readonly(
          "start", [](const CallRecord& it) { return Seconds(it.start.time_since_epoch()); })
      .def_readonly("duration", &CallRecord::duration);
  py::class_<Activity>(module, "Activity")
      .def_readonly("calls_per_second", &Activity::calls_per_second)
      .def_readonly("bytes_per_second", &Activity::bytes_per_second)
      .def_readonly("share_in_calls", &Activity::share_in_calls);
  py::class_<GroupStatus>(module, "GroupStatus")
      .def_readonly("id", &GroupStatus::id)
      .def_readonly("replaced", &GroupStatus::replaced)
      .def_readonly("backend", &GroupStatus::backend)
      .def_readonly("encrypts_arrays", &GroupStatus::encrypts_arrays)
      .def_readonly("calls", &GroupStatus::calls)
      .def_readonly("activity", &GroupStatus::activity)
      .def_property_readonly("error", [](const GroupStatus& it) { return decode_text(it.error); });
  py::class_<RankStatus>(module, "RankStatus")
      .def_readonly("rank", &RankStatus::rank)
      .def_readonly("pid", &RankStatus::pid)
      .def_readonly("groups", &RankStatus::groups)
      .def_readonly("stack", &RankStatus::stack)
      .def_property_readonly("host", [](const RankStatus& it) { return decode_text(it.host); })
      .def_property_readonly("state", [](const RankStatus& it) { return kRankStates[it.state]; });

  module.def(
      "inspect",
      [](const std::string& host, int port, std::optional<std::string> token, bool history,
         bool stacks) {
        return inspect(host, port, {std::move(token), history, stacks});
      },
      Unlocked());
  py::class_<Finding>(module, "Finding")
      .def_readonly("topic", &Finding::topic)
      .def_readonly("ok", &Finding::ok)
      .def_property_readonly("text", [](const Finding& it) { return decode_text(it.text); });
  module.def(
      "examine",
      [](std::string nccl_library) { return examine({.nccl_library = std::move(nccl_library)}); },
      Unlocked());
  module.def("count_gpus", count_gpus, Unlocked());
  module.def("to_trace", [](const JobStatus& ranks) { return decode_text(to_trace(ranks)); });
}

}  // namespace rankwise::python
