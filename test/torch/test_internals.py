"""The private names of torch's that rankwise uses. After an upgrade these say which has changed."""

import ast
import inspect
import logging
import re
import sys
import threading
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d as c10d

import rankwise
from jobs import raises
from rankwise._arrays import torch_internals as internals
from rankwise._torch import wrapped_work
from torch_jobs import HAS_DISPATCHER, TorchJob

CHECKS = {}


def checks(*names, where=True):
    def add(function):
        CHECKS.update(dict.fromkeys(names, function if where else None))
        return function

    return add


@checks("base_of")
def a_view_knows_its_base():
    x = torch.ones(2)
    assert internals.base_of(x) is None and internals.base_of(x[1:]) is x


@checks("is_lazy_result")
def a_functional_collective_is_lazy():
    lazy = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    assert internals.is_lazy_result(lazy) and not internals.is_lazy_result(lazy.wait())


@checks("can_swap_memory", "swap_memory")
def storages_swap_their_memory():
    x, y = torch.zeros(2), torch.ones(2)
    assert internals.can_swap_memory(x.untyped_storage()) or not HAS_DISPATCHER
    if internals.can_swap_memory(x.untyped_storage()):
        internals.swap_memory(x.untyped_storage(), y.untyped_storage())
        assert (x.tolist(), y.tolist()) == ([1, 1], [0, 0])


@checks("in_backward_pass", "after_backward_pass", "is_autograd_engine")
def a_hook_knows_where_it_runs():
    seen = []

    def hook(_):
        frame = sys._getframe()
        internals.after_backward_pass(lambda: seen.append("after"))
        seen.append(internals.in_backward_pass())
        seen.extend(map(internals.is_autograd_engine, (frame.f_back, frame)))

    x = torch.ones(1, requires_grad=True)
    x.register_hook(hook)
    x.sum().backward()
    assert seen == [True, True, False, "after"] and not internals.in_backward_pass()


@checks("hide_from_dynamo")
def a_hidden_function_is_not_traced():
    def is_traced(x):
        return x + torch.compiler.is_compiling()

    internals.hide_from_dynamo(is_traced)
    assert torch.compile(lambda x: is_traced(x) * 1, backend="eager")(torch.zeros(1)).item() == 0


@checks("is_profiling", "start_profiler_event")
def an_event_has_shapes_and_may_end_on_another_thread():
    assert not internals.is_profiling()
    with torch.profiler.profile(record_shapes=True) as profile:
        assert internals.is_profiling()
        thread = threading.Thread(target=internals.start_profiler_event("it", [torch.ones(3)]))
        thread.start()
        thread.join()
    [event] = (event for event in profile.events() if event.name == "it")
    assert event.input_shapes == [[3]] and event.is_async


@checks("finished_work_class", "work_result", "error_type", where=HAS_DISPATCHER)
def a_finished_work_has_its_results():
    work = internals.finished_work_class()([x := torch.ones(1)])
    assert work.wait() and work.get_future().wait()[0] is x
    assert work.get_future_result().wait() == internals.work_result("SUCCESS")
    assert len({internals.work_result(name) for name in ("SUCCESS", "TIMEOUT", "COMM_ERROR")}) == 3
    assert internals.error_type("SUCCESS") != internals.error_type("COMM_ERROR")


@checks("backend_options", "timeout_of")
def options_have_their_timeout():
    for name in ("gloo", "rankwise"):
        assert internals.timeout_of(internals.backend_options(name, timedelta(1))) == timedelta(1)


@checks("ask_source_rank", where=HAS_DISPATCHER)
def a_wrapped_work_is_asked_for_its_sender():
    wrapped_work._search.found = found = []
    internals.ask_source_rank(dist.barrier(async_op=True))
    assert len(found) == 1 and found[0].wait()


@checks("keep_while_used", where=HAS_DISPATCHER)
def a_backend_lives_as_long_as_cpp_holds_it():
    class Named(dist.BackendBase):
        def getBackendName(self):
            return "named"

    internals.keep_while_used(backend := Named(0, 1))
    wrapper, alive = c10d._ProcessGroupWrapper(backend, backend), weakref.ref(backend)
    del backend
    assert wrapper.name() == "named"
    del wrapper
    assert alive() is None


@checks("registers_eager_calls", "register_work", "wait_for_registered_works")
def a_registered_work_is_waited_for():
    class Work(dist.Work):
        def wait(self, timeout=None):
            return bool(x.add_(1))

    x, work = torch.zeros(1), Work()
    assert not internals.registers_eager_calls()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        assert internals.registers_eager_calls()
    internals.register_work(x, work)
    internals.wait_for_registered_works(x)
    assert x.item() == 1


@checks("backends_of", "is_registered", "groups")
def a_group_lists_its_backends():
    other = dist.new_group()
    assert internals.groups() == [dist.group.WORLD, other]
    assert internals.backends_of(dist.group.WORLD)["cpu"].name() == "rankwise"
    assert internals.is_registered(dist.group.WORLD)
    assert not internals.is_registered(dist.ProcessGroup(dist.HashStore(), 0, 1))


@checks("finish_shrink_group_with", where=hasattr(dist, "shrink_group"))
def shrink_group_lets_another_function_finish():
    internals.finish_shrink_group_with(str, lambda *arguments: arguments)
    assert "_finalize_shrunk_group" in inspect.getsource(c10d.shrink_group)
    details = {"process_group": "group"}
    assert c10d._finalize_shrunk_group(details, {1}, "answer") == ("group", {1}, "answer")


@checks("why_reducer_is_fixed", "drop_reducer", "make_reducer")
def ddp_takes_a_new_reducer():
    def hook(calls, bucket):
        calls.append(bucket.index())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def wrapped(**options):
        return torch.nn.parallel.DistributedDataParallel(module, **options)

    module, calls = torch.nn.Linear(1, 1), []
    (model := wrapped()).register_comm_hook(calls, hook)
    output, old = model(torch.ones(1)), model.reducer
    assert not internals.why_reducer_is_fixed(model) and internals.drop_reducer(model) is None
    output.backward()
    assert internals.make_reducer(model, None) == [(hook, calls)] and not calls
    assert model.reducer not in (old, None)
    internals.drop_reducer(model)
    assert internals.make_reducer(model, dist.BuiltinCommHookType.ALLREDUCE) == []
    assert internals.drop_reducer(model) == dist.BuiltinCommHookType.ALLREDUCE
    delayed = {"delay_all_reduce_named_params": [("bias", module.bias)]}
    assert internals.why_reducer_is_fixed(wrapped(**delayed, param_to_hook_all_reduce=module.bias))


@checks("exception_log", "BEFORE_SENDING_OBJECTS")
def torch_logs_its_errors():
    internals.exception_log().addHandler(handler := logging.Handler())
    handler.emit = (records := []).append
    with raises(TypeError):
        dist.all_reduce("text")
    assert len(records) == 1
    assert all(inspect.isfunction(getattr(c10d, name)) for name in internals.BEFORE_SENDING_OBJECTS)


@checks("replace_gloo_class")
def every_module_gets_the_stand_in():
    internals.replace_gloo_class(int)
    assert dist.ProcessGroupGloo is c10d.ProcessGroupGloo is int
    assert torch._C._distributed_c10d.ProcessGroupGloo is int


@checks("replace_gloo_creator", where=HAS_DISPATCHER)
def a_creator_makes_the_groups_of_gloo():
    class StandIn(dist.BackendBase):
        def getBackendName(self):
            return "stand-in"

    internals.replace_gloo_creator(lambda *_: StandIn(0, 1), StandIn)
    group = dist.new_group(backend="gloo")
    assert type(internals.backends_of(group)["cpu"]) is StandIn and group.name() == "gloo"


@checks("redirect_gloo_groups", where=not HAS_DISPATCHER)
def another_backend_makes_the_groups_of_gloo():
    internals.redirect_gloo_groups("rankwise")
    group = dist.new_group(backend="gloo")
    assert group.name() == "rankwise" and dist.get_backend(group) == "gloo"


@pytest.mark.parametrize("check", dict.fromkeys(filter(None, CHECKS.values())))
def test_it_does_what_rankwise_expects(tmp_path, check):
    TorchJob(1, tmp_path).run(lambda *_: check())


def test_every_use_has_a_check():
    defined = set()
    for node in ast.parse(inspect.getsource(internals)).body:
        targets = [each.id for each in getattr(node, "targets", ())]
        defined.update([node.name] if isinstance(node, ast.FunctionDef) else targets)
    assert {name for name in defined if not name.startswith("_")} == CHECKS.keys()


def private_names_in(path):
    """Those of attributes and imports that the package does not define itself."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(each.name for each in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for each in node.names for part in each.name.split("."))


def test_no_other_file_uses_a_private_name():
    package = Path(rankwise.__file__).parent
    files = [
        *package.glob("_torch/*.py"),
        package / "torch.py",
        package / "_arrays/torch_memory.py",
    ]
    own = {
        "_calls",
        "_entries",
        "_event",
        "_outputs",
        "_stashes",
        "_name",
        "_description",
        "_owner",
        "_origin",
    }
    for path in files:
        names = set(private_names_in(path)) - own
        assert not [name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)], path
