#include <pybind11/stl.h>
#include <rankwise/world.h>

#include "bind.h"
#include "pending_call.h"
#include "runner.h"

namespace rankwise::python {
namespace {

using GroupHolder = std::unique_ptr<Group, DeleteWithoutGil>;

template <class Make>
py::object made_without_gil(Make make) {
  std::optional<Group> group;
  {
    const WithoutGil released;
    group = make();
  }
  return to_python(std::move(group));
}

std::span<PyObject* const> items(const py::tuple& tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()), tuple.size()};
}

template <Work (Group::*Start)(const Op&) const>
std::unique_ptr<PendingCall> start(const py::object& self, const py::args& arguments) {
  const auto& group = self.cast<const Group&>();
  auto call = std::make_unique<Call>(group, items(arguments));
  std::optional<Work> work;
  {
    const WithoutGil released;
    work = (group.*Start)(call->op());
  }
  return std::make_unique<PendingCall>(self, std::move(call), std::move(*work));
}

std::vector<std::unique_ptr<PendingCall>> start_batch(const py::object& self,
                                                      const std::vector<py::tuple>& batch) {
  const auto& group = self.cast<const Group&>();
  std::vector<std::unique_ptr<Call>> calls;
  std::vector<Op> ops;
  ops.reserve(batch.size());
  try {
    for (const py::tuple& arguments : batch) {
      ops.push_back(
          calls.emplace_back(std::make_unique<Call>(group, items(arguments), true))->op());
    }
  } catch (const std::exception& error) {
    std::vector<Addressing> messages;
    messages.reserve(batch.size());
    for (const py::tuple& arguments : batch)
      messages.push_back(Call::addressing_of(items(arguments)));
    refuse(group, error.what(), messages);
    throw;
  }
  std::vector<Work> works;
  {
    const WithoutGil released;
    works = group.batch_p2p(ops);
  }
  std::vector<std::unique_ptr<PendingCall>> started;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    started.push_back(
        std::make_unique<PendingCall>(self, std::move(calls[i]), std::move(works[i])));
  }
  return started;
}

py::object join(bool as_default, std::string backend, std::optional<int> rank,
                std::optional<int> world_size, std::optional<std::string> master_addr,
                std::optional<int> master_port, std::shared_ptr<Store> store,
                std::optional<std::string> device, Timeout timeout,
                std::optional<std::string> token, std::string nccl_library) {
  const GroupOptions options{.backend = std::move(backend),
                             .rank = rank,
                             .world_size = world_size,
                             .master_addr = std::move(master_addr),
                             .master_port = master_port,
                             .store = std::move(store),
                             .device = std::move(device),
                             .timeout = std::optional<Seconds>(timeout),
                             .token = std::move(token),
                             .nccl_library = std::move(nccl_library)};
  return made_without_gil(
      [&] { return as_default ? init_process_group(options) : Group(options); });
}

void bind_kinds(py::module_& module) {
  using enum OpKind;
  const std::pair<const char*, OpKind> kinds[] = {
      {"BARRIER", Barrier},
      {"BROADCAST", Broadcast},
      {"ALL_REDUCE", AllReduce},
      {"REDUCE", Reduce},
      {"ALL_GATHER", AllGather},
      {"GATHER", Gather},
      {"SCATTER", LabelledScatter},
      {"PLAIN_SCATTER", Scatter},
      {"REDUCE_SCATTER", ReduceScatter},
      {"ALL_TO_ALL", AllToAll},
      {"ALL_GATHER_V", AllGatherV},
      {"ALL_TO_ALL_V", AllToAllV},
      {"BROADCAST_OBJECT", BroadcastObject},
      {"ALL_GATHER_OBJECT", AllGatherObject},
      {"GATHER_OBJECT", GatherObject},
      {"SCATTER_OBJECT", ScatterObject},
      {"SEND", Send},
      {"RECV", Recv},
      {"SEND_OBJECT", SendObject},
      {"RECV_OBJECT", RecvObject},
  };
  for (const auto& [name, kind] : kinds) module.attr(name) = static_cast<int>(kind);
  module.attr("AVERAGED") = Op::Averaged << kVariantShift;
  module.attr("PREMULTIPLIED") = Op::Premultiplied << kVariantShift;
  module.attr("WIDENED") = Op::Widened << kVariantShift;
  module.attr("FROM_COMPLEX") = Op::FromComplex << kVariantShift;
  module.attr("ORDERED") = kOrdered;
  module.attr("WITH_TERMS") = kWithTerms;
}

}  // namespace

py::object to_python(std::optional<Group> group) {
  return group ? py::cast(GroupHolder(new Group(std::move(*group)))) : py::none();
}

void bind_groups(py::module_& module) {
  using Number = std::optional<std::int64_t>;
  bind_kinds(module);
  py::class_<Group, GroupHolder>(module, "Handle")
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def_property_readonly("backend", &Group::backend)
      .def_property_readonly("device", &Group::device)
      .def_property_readonly("id", &Group::id)
      .def_property_readonly("global_ranks", &Group::global_ranks)
      .def_property(
          "timeout", [](const Group& group) { return group.timeout().count(); },
          [](const Group& group, double timeout) { group.set_timeout(Seconds{timeout}); })
      .def("address", &Group::address)
      .def("failed", &Group::failed)
      .def("closed", &Group::closed)
      .def("runner", make_runner)
      .def("start", start<&Group::start>)
      .def("enqueue", start<&Group::enqueue>)
      .def("start_batch", start_batch)
      .def("refuse", refuse)
      .def("drain", &Group::drain, Unlocked())
      .def("split",
           [](const Group& group, Number color, Number key) {
             return made_without_gil([&] { return group.split(color, key); });
           })
      .def("new_group",
           [](const Group& group, const std::vector<int>& ranks) {
             return made_without_gil([&] { return group.new_group(ranks); });
           })
      .def("subgroup",
           [](const Group& group, const std::vector<int>& ranks, Timeout timeout) {
             return made_without_gil(
                 [&] { return group.subgroup(ranks, std::optional<Seconds>(timeout)); });
           })
      .def("shrink",
           [](const Group& group, Timeout timeout) {
             return made_without_gil([&] { return group.shrink(std::optional<Seconds>(timeout)); });
           })
      .def("history", &Group::history, Unlocked())
      .def(
          "export_trace",
          [](const Group& group, const std::string& path) { group.export_trace(path); }, Unlocked())
      .def("abort", &Group::abort, Unlocked())
      .def("close", &Group::close, Unlocked());

  module.def("join", join);
  module.def("default_group", [] { return to_python(default_group()); });
  module.def("shrink", [](Timeout timeout) {
    return made_without_gil([&] { return shrink(std::optional<Seconds>(timeout)); });
  });
  module.def("destroy_process_group", destroy_process_group, Unlocked());
  module.def("is_initialized", is_initialized);
  module.def("is_distributed", is_distributed);
  module.def("get_rank", get_rank);
  module.def("get_world_size", get_world_size);
  module.def("get_local_rank", get_local_rank);
  module.def("get_master_addr", get_master_addr);
  module.def("get_master_port", get_master_port);
  module.def("get_free_ports", get_free_ports);
}

}  // namespace rankwise::python
