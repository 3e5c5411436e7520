"""Every use of a private name of torch's, each where nothing public serves.

The package never imports torch for its own sake, so call these only once it has been imported.
test/torch/test_internals.py has a test for each, and checks that no other file uses such a name.
"""

import inspect
import logging
import operator
import sys
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any


def _torch() -> Any:
    return sys.modules["torch"]


def _c10d() -> Any:
    return _torch()._C._distributed_c10d


def _world() -> Any:
    return _torch().distributed.distributed_c10d._world


# Tensors

base_of = operator.attrgetter("_base")
"""Returns the tensor that a view was made from, or None."""


def is_lazy_result(x: Any) -> bool:
    """Whether it is the result of a functional collective, which has to be waited for."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(x, module.AsyncCollectiveTensor)


def can_swap_memory(storage: Any) -> bool:
    return hasattr(storage, "_swap_data_ptr_")


def swap_memory(storage: Any, other: Any) -> None:
    storage._swap_data_ptr_(other)


# Autograd, the compiler and the profiler


def in_backward_pass() -> bool:
    return bool(_torch()._C._current_graph_task_id() >= 0)


def after_backward_pass(callback: Callable[[], object]) -> None:
    _torch().autograd.Variable._execution_engine.queue_callback(callback)


def is_autograd_engine(frame: types.FrameType | None) -> bool:
    """In a backward pass, whether a function with that calling frame was called from C++."""
    return frame is None or frame.f_code is _torch().autograd.graph._engine_run_backward.__code__


def hide_from_dynamo(function: types.FunctionType) -> None:
    """As torch.compiler.disable, without its import and its cost for each call."""
    eval_frame = _torch()._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    vars(function)["_torchdynamo_disable"] = True
    strategy = eval_frame._FrameExecStrategy(skip, skip)  # The second is for its callees.
    eval_frame.set_code_exec_strategy(inspect.unwrap(function).__code__, strategy)


def is_profiling() -> Any:
    return sys.modules["torch.autograd.profiler"]._is_profiler_enabled


def start_profiler_event(name: str, inputs: list[Any]) -> Callable[[], object]:
    """Returns the function that ends it, which any thread may call. Unlike record_function, it
    records the inputs' shapes.
    """
    torch = _torch()
    record = torch.autograd._record_function_with_args_enter(name, *inputs)
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    return lambda: ended.set_result(None)


# Works


def finished_work_class() -> Any:
    """From torch 2.16, the class of a Work that has succeeded and needs no Python. It takes the
    call's outputs.
    """
    return _c10d().FakeWork


def work_result(name: str) -> int:
    """Returns a value for Work.get_future_result, such as "SUCCESS"."""
    return int(getattr(_c10d().WorkResult, name))


def ask_source_rank(work: Any) -> None:
    """Calls the Work's source_rank(), without the warning that the public name gives."""
    work._source_rank()


def registers_eager_calls() -> bool:
    """Whether this is inside allow_inflight_collective_as_graph_input_ctx."""
    return bool(_c10d()._allow_inflight_collective_as_graph_input())


def register_work(tensor: Any, work: Any) -> None:
    _c10d()._register_work(tensor, work)


def wait_for_registered_works(tensor: Any) -> None:
    _torch().ops._c10d_functional.wait_tensor(tensor)


# Groups


def error_type(name: str) -> Any:
    """Returns a value for Backend.get_error, such as "TIMEOUT"."""
    return getattr(_c10d().ErrorType, name)


def backend_options(name: str, timeout: timedelta) -> Any:
    """Returns what a backend has as `options`. Programs expect Gloo's fields under Gloo's name."""
    distributed = _torch().distributed
    is_gloo = name == "gloo" or not hasattr(distributed, "BackendBase")
    options = distributed.ProcessGroupGloo._Options() if is_gloo else _c10d().Backend.Options(name)
    options._timeout = timeout
    return options


def timeout_of(backend_options: Any) -> timedelta:
    timeout: timedelta = backend_options._timeout
    return timeout


def backends_of(group: Any) -> dict[str, Any]:
    """Returns a group's backends by device type, without the wrapper of torch's debug mode."""
    found = {device.type: group._get_backend(device) for device in group._device_types}
    return {device: getattr(each, "wrapped_pg", each) for device, each in found.items()}


def keep_while_used(backend: Any) -> None:
    """Ties a Python backend's life to that of its C++ half. torch does so only in this method."""
    group_class = _torch().distributed.ProcessGroup
    group = group_class(_torch().distributed.HashStore(), backend.rank(), backend.size())
    group._register_backend(_torch().device("cpu"), group_class.BackendType.CUSTOM, backend)


def is_registered(group: Any) -> bool:
    """Whether torch has finished making the group."""
    return group in _world().pg_map


def groups() -> list[Any]:
    """Returns the world, and the groups in it that this rank belongs to."""
    return list(_world().pg_map)


def finish_shrink_group_with(kind: type, finish: Callable[[Any, set[int], Any], Any]) -> None:
    """If a backend's shrink() returns a `kind`, dist.shrink_group returns what `finish` makes of
    the old group, the excluded ranks and that answer.
    """
    c10d = _torch().distributed.distributed_c10d
    own = c10d._finalize_shrunk_group

    def finalize(group_info: Any, excluded: set[int], answer: Any, *rest: Any) -> Any:
        if isinstance(answer, kind):
            return finish(group_info["process_group"], excluded, answer)
        return own(group_info, excluded, answer, *rest)

    c10d._finalize_shrunk_group = finalize


def exception_log() -> logging.Logger:
    """The functions of torch.distributed log here what they raise."""
    log: logging.Logger = _torch().distributed.c10d_logger._c10d_logger
    return log


BEFORE_SENDING_OBJECTS = {
    "_object_to_tensor",
    "_validate_output_list_for_rank",
    "_canonicalize_group_rank",
}
"""The functions in which a call for objects can fail before it has made a collective."""


# DistributedDataParallel


def why_reducer_is_fixed(model: Any) -> str:
    """Returns the option, if any, whose set-up `make_reducer` would not repeat."""
    if model.mixed_precision is not None:
        return "mixed_precision"
    return "delay_all_reduce_named_params" if model._delay_all_reduce_params else ""


def drop_reducer(model: Any) -> Any:
    """Returns the type of the reducer's built-in comm hook, if it has one."""
    hook = None
    if getattr(model, "reducer", None) is not None:
        name = model._get_ddp_logging_data().get("comm_hook")
        kinds = _torch().distributed.BuiltinCommHookType.__members__.values()
        hook = next((kind for kind in kinds if str(kind) == name), None)
        model._remove_autograd_hooks()
    model.reducer = model.logger = None
    return hook


def make_reducer(model: Any, builtin_hook: Any) -> list[tuple[Any, Any]]:
    """Sets the model up for the default group, as before its first step and without collectives.

    Returns its comm hooks in Python, each with its state, which have to be registered again.
    """
    model.process_group = _torch().distributed.group.WORLD
    model._has_rebuilt_buckets = model._static_graph_delay_allreduce_enqueued = False
    model.require_forward_param_sync = True
    model.__setstate__(model.__getstate__())
    if builtin_hook is not None:
        model._register_builtin_comm_hook(builtin_hook)
    hooks: list[tuple[Any, Any]] = model._comm_hooks
    model._comm_hooks = []
    return hooks


# Taking Gloo's place


def replace_gloo_class(stand_in: type) -> None:
    distributed = _torch().distributed
    for module in (distributed, distributed.distributed_c10d, _c10d()):
        module.ProcessGroupGloo = stand_in


def replace_gloo_creator(create: Callable[..., Any], gloo_class: type) -> None:
    """From torch 2.16, has `create` make the backend "gloo", as an instance of `gloo_class`.

    DDP's C++ takes the backend of a group whose default type is GLOO for torch's own class, and
    reads its memory. So such a group gets the type CUSTOM, and only Python sees the name "gloo".
    """
    distributed = _torch().distributed
    group_class, kinds = distributed.ProcessGroup, distributed.ProcessGroup.BackendType
    register, name_of_type = group_class._register_backend, group_class._get_backend_name

    def name(group: Any) -> str:
        real: str = name_of_type(group)
        backends = backends_of(group).values() if real == "custom" else ()
        return "gloo" if backends and all(isinstance(b, gloo_class) for b in backends) else real

    def register_backend(self: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        is_ours = isinstance(getattr(backend, "wrapped_pg", backend), gloo_class)
        if is_ours and backend_type == kinds.GLOO and name(self) == "gloo":
            self._set_default_backend(backend_type := kinds.CUSTOM)
        register(self, device, backend_type, backend)

    group_class._register_backend = register_backend
    group_class._get_backend_name = group_class.name = name
    devices = distributed.Backend.backend_capability["gloo"]
    distributed.Backend.register_backend("gloo", create, True, devices, _backend_type=kinds.GLOO)


def redirect_gloo_groups(backend: str) -> None:
    """Before torch 2.16, has `backend` make each group that asks for nothing but Gloo."""
    c10d = _torch().distributed.distributed_c10d
    make = c10d._new_process_group_helper

    def make_group(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(make).bind(*arguments, **named)
        asked = call.arguments["backend"]
        config = c10d.BackendConfig(asked)
        if set(config.get_device_backend_map().values()) != {"gloo"}:
            return make(*arguments, **named)
        call.arguments["backend"] = backend
        group, store = make(*call.args, **call.kwargs)
        if is_registered(group):
            _world().pg_map[group] = asked, store
            _world().pg_backend_config[group] = str(config)
        return group, store

    c10d._new_process_group_helper = make_group
