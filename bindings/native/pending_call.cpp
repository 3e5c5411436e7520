// Runs and starts the calls that Python has planned.

#include "bind.h"
#include "call.h"
#include "completion_queue.h"
#include "program_order.h"

namespace rankwise::python {
namespace {

/// A call that was started. Its arrays live until it has finished, even if this object does not.
struct PendingCall : Work {
  PendingCall(py::object owner, std::unique_ptr<Call> started, Work work)
      : Work(std::move(work)), handle(std::move(owner)), call(std::move(started)) {
    release_unused();
  }
  PendingCall(const PendingCall&) = delete;
  PendingCall& operator=(const PendingCall&) = delete;

  ~PendingCall() {
    if (call && !done()) keep_while(std::move(call), [work = Work(*this)] { return !work.done(); });
  }

  /// It may be called once, after a wait has succeeded, and releases the arrays.
  py::object take_result() {
    if (!call || !done()) throw py::value_error("the call has no result to take");
    return std::exchange(call, nullptr)->take_result(wait());
  }

  py::object handle;  ///< Keeps the group from closing under the call.
  std::unique_ptr<Call> call;
};

/// If `op` cannot be read, it refuses the call, or the whole batch that the call belongs to.
std::unique_ptr<Call> read_or_refuse(const Group& group, py::handle op, bool is_blocking,
                                     py::handle batch = {}) {
  await_earlier_calls();
  try {
    return std::make_unique<Call>(group, op, is_blocking);
  } catch (const std::exception& error) {
    refuse(group, error.what(), batch ? py::tuple(batch.cast<py::list>()) : py::make_tuple(op));
    throw;
  }
}

py::object run_call(const Group& group, py::handle op) {
  const auto call = read_or_refuse(group, op, true);
  return call->take_result(without_gil([&] { return group.run(call->op()); }));
}

/// `pair` holds a send and a receive.
int run_sendrecv(const Group& group, const py::list& pair) {
  const auto send = read_or_refuse(group, pair[0], true, pair);
  const auto receive = read_or_refuse(group, pair[1], true, pair);
  return without_gil([&] { return group.sendrecv(&send->op(), &receive->op()); });
}

/// Returns None, or the source, the count, the dtype's name and size, and whether it is an object.
py::object probe_message(const Group& group, py::handle src, std::int64_t tag, bool wait) {
  const int peer = peer_of(OpKind::Probe, src);
  await_earlier_calls();
  const std::optional<Message> found =
      without_gil([&] { return wait ? group.probe(peer, tag) : group.try_probe(peer, tag); });
  if (!found) return py::none();
  return py::make_tuple(found->source, found->count, found->dtype.name(), found->dtype.size(),
                        found->is_object);
}

std::size_t wait_for_any(const std::vector<const PendingCall*>& calls, Timeout timeout) {
  std::vector<Work> works;
  works.reserve(calls.size());
  for (const PendingCall* call : calls) works.emplace_back(*call);
  return wait_any(works, timeout);
}

template <Work (Group::*Start)(const Op&) const>
std::unique_ptr<PendingCall> start_call(const py::object& handle, py::handle op) {
  const auto& group = handle.cast<const Group&>();
  auto call = read_or_refuse(group, op, false);
  Work work = without_gil([&] { return (group.*Start)(call->op()); });
  return std::make_unique<PendingCall>(handle, std::move(call), std::move(work));
}

auto start_batch(const py::object& handle, const py::list& batch) {
  const auto& group = handle.cast<const Group&>();
  std::vector<std::unique_ptr<Call>> calls;
  std::vector<Op> ops;
  for (const py::handle op : batch) {
    ops.push_back(calls.emplace_back(read_or_refuse(group, op, false, batch))->op());
  }
  const std::vector<Work> works = without_gil([&] { return group.batch_p2p(ops); });
  std::vector<std::unique_ptr<PendingCall>> started(calls.size());
  for (std::size_t i = 0; i < calls.size(); ++i) {
    started[i] = std::make_unique<PendingCall>(handle, std::move(calls[i]), works[i]);
  }
  return started;
}

void bind_constants(py::module_& module) {
  // Going backwards, a name that several kinds have is left with the plainest.
  for (int kind = static_cast<int>(OpKind::Probe); kind >= 0; --kind) {
    const py::str name(to_string(static_cast<OpKind>(kind)));
    module.attr(name.attr("upper")()) = kind;
  }
  module.attr("LABELLED_SCATTER") = static_cast<int>(OpKind::LabelledScatter);
  module.attr("LABELLED_SCATTER_V") = static_cast<int>(OpKind::LabelledScatterV);
  module.attr("EXCLUSIVE_SCAN") = static_cast<int>(OpKind::ExclusiveScan);
  module.attr("ALL_REDUCE_TREE") = static_cast<int>(OpKind::AllReduceTree);
  module.attr("BROADCAST_TREE") = static_cast<int>(OpKind::BroadcastTree);
  module.attr("AVERAGED") = static_cast<int>(Op::Averaged);
  module.attr("PREMULTIPLIED") = static_cast<int>(Op::Premultiplied);
  module.attr("WIDENED") = static_cast<int>(Op::Widened);
  module.attr("FROM_COMPLEX") = static_cast<int>(Op::FromComplex);
}

}  // namespace

void bind_calls(py::module_& module) {
  bind_constants(module);
  module.def("run", run_call);
  module.def("start", start_call<&Group::start>);
  module.def("enqueue", start_call<&Group::enqueue>);
  module.def("start_batch", start_batch);
  module.def("sendrecv", run_sendrecv);
  module.def("probe", probe_message);
  module.def("wait_any", wait_for_any, InOrder());
  module.def("await_earlier_calls_with",
             [](py::handle waiter) { earlier_calls_waiter = waiter.inc_ref(); });

  py::class_<PendingCall>(module, "PendingCall")
      .def("wait", &Work::wait, InOrder())
      .def(
          "wait_on",
          [](const PendingCall& self, std::uintptr_t stream, Timeout timeout) {
            return self.wait_on(reinterpret_cast<void*>(stream), timeout);
          },
          Unlocked())
      .def("cancel", &Work::cancel, Unlocked())
      // For a plain call on a GPU, which has no further use for its Op once it has returned.
      .def("release_arrays", [](PendingCall& self) { self.call.reset(); })
      .def("take_result", &PendingCall::take_result)
      .def("when_done",
           [](const PendingCall& self, CompletionQueue& queue, py::object callback) {
             self.add_done_callback(queue.pusher_of(std::move(callback)));
           })
      .def("peek", &Work::peek)
      .def("done", &Work::done);

  // It is never deleted, because a library thread may push to it at any time.
  py::class_<CompletionQueue, std::unique_ptr<CompletionQueue, py::nodelete>>(module,
                                                                              "CompletionQueue")
      .def(py::init())
      .def("pop", &CompletionQueue::pop);
}

}  // namespace rankwise::python
