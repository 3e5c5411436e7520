"""The main loop of a Session's worker, which runs the controller's commands one at a time."""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Iterable
from typing import Any

from rankwise import _native
from rankwise._core.group import Group
from rankwise._errors import Error, PeerLostError
from rankwise._rpc import errors
from rankwise._rpc.pickling import Parts, dumps, loads, require_intact
from rankwise._session import protocol
from rankwise._session.groups import Groups
from rankwise._session.main_module import MainModule
from rankwise._session.worker import Worker, worker

_LONGEST_REASON = 300


class _Failed(BaseException):
    """Stands for the value of a Ref whose task raised. A task that needs it fails the same way."""

    def __init__(self, reply: Parts) -> None:
        self.reply = reply


def value_of(key: int) -> Any:
    """A Ref in a task's arguments is unpickled by a call of this function."""
    me = worker()
    for limit, what in me._lost_values:
        if key < limit:
            problem = f"the value of this Ref was lost with the former worker {me.id}: {what}"
            raise _Failed(_pack(PeerLostError(problem, [me.id]), me.id, key))
    value = me._values[key]
    if type(value) is _Failed:
        raise _Failed(value.reply)
    return value


def _pack(error: BaseException, worker_id: int, origin: int) -> Parts:
    """The last part is the key of the Ref whose task raised it first, or -1."""
    return [*errors.pack(error, f"worker {worker_id}"), b"%d" % origin]


class Executor:
    def __init__(self, config: protocol.WorkerConfig, token: bytes, whole_process: bool) -> None:
        self._config, self._token, self._whole_process = config, token, whole_process
        self._controller = protocol.ControllerClient(
            config.host, config.port, token, config.max_message_bytes
        )
        self._membership = self._controller.call(protocol.WORKER, (config.id, config.incarnation))
        self._groups: Groups | None = None
        self._main_module = MainModule() if whole_process else None
        self._busy = False
        self._finished = threading.Event()
        threading.Thread(target=self._watch, name="rankwise-watch", daemon=True).start()

    def run(self, control: Group | None = None, others: Iterable[Group] = ()) -> bool:
        """Returns whether the controller shut down, rather than vanished."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._finished.set)
            stack.callback(self._controller.node.close, "the worker has ended")
            while (request := self._controller.node.take()) is not None:
                if request.handler == protocol.FORM:
                    self._form(request, control, others, stack)
                else:
                    self._answer(request)
        return self._membership.succeeded()

    def _form(
        self,
        request: _native.IncomingCall,
        control: Group | None,
        others: Iterable[Group],
        stack: contextlib.ExitStack,
    ) -> None:
        """The request names the store of a new job, or None if this is the Session's first."""
        config = self._config
        new_store_port, lost_values = loads(request.take())
        try:
            with contextlib.ExitStack() as on_failure:
                control = control or on_failure.enter_context(self._join(new_store_port))
                groups = Groups(control, config.timeout, config.num_groups, others)
                if new_store_port is not None:
                    groups.take_over(self._groups)
                on_failure.pop_all()
            is_first, self._groups = self._groups is None, groups
            if is_first:
                self._worker = self._make_worker(groups, stack)
            self._worker._lost_values = lost_values
        except Exception as error:
            return self._controller.node.reply(request, _pack(error, config.id, -1), True)
        self._controller.node.reply(request, dumps(None), False)

    def _join(self, store_port: int | None) -> Group:
        config = self._config
        return Group(
            config.backend,
            rank=config.id,
            world_size=config.size,
            master_addr=config.host,
            master_port=store_port or config.store_port,
            timeout=config.timeout,
            token=self._token,
        )

    def _make_worker(self, groups: Groups, stack: contextlib.ExitStack) -> Worker:
        config = self._config
        stack.callback(self._close_groups)
        made = Worker(
            config.local_id, groups.group, groups.subgroup, self._send, not self._whole_process
        )
        stack.callback(made._values.clear)
        stack.callback(made.state.clear)
        # In a process of its own, the threads that tasks start see the worker too.
        _native.set_worker(made, self._whole_process)
        stack.callback(_native.set_worker, None, self._whole_process)
        if self._main_module is not None:
            stack.callback(self._main_module.restore)
            sys.path[:] = dict.fromkeys([*config.path, *sys.path, os.getcwd()])
        return made

    def _close_groups(self) -> None:
        assert self._groups is not None
        self._groups.close()

    def _watch(self) -> None:
        self._membership.wait(None)
        self._controller.node.close("the controller has gone")
        if self._busy and self._groups is not None:
            self._groups.abort_all("the Session has ended")
        if self._whole_process and not self._finished.wait(protocol.GRACE_SECONDS / 2):
            os._exit(0 if self._membership.succeeded() else 1)

    def _answer(self, request: _native.IncomingCall) -> None:
        header, *parts = request.take()
        number, known_healthy, keep, dropped = pickle.loads(header)
        values, is_task = self._worker._values, request.handler == protocol.TASK
        assert self._groups is not None
        self._busy = True
        try:
            for key in dropped:
                values.pop(key, None)
            if is_task:
                if not known_healthy:
                    self._groups.repair()
                # The last task may have shrunk it.
                _native.set_worker_group(self._worker, self._groups.group)
                require_intact(request)
                result = self._run_task(*loads(parts))
                if keep:
                    values[number], result = result, None
                if self._groups.find_failure():
                    self._controller.call(protocol.BROKEN).wait(None)
                self._await_messages()
            else:
                result = value_of(number) if request.handler == protocol.GET else None
            self._controller.node.reply(request, dumps(result), False)
        except BaseException as error:
            origin = number if keep else -1
            known = isinstance(error, _Failed) and error.reply
            reply = known or _pack(error, self._config.id, origin)
            if is_task:
                cause = str(reply[0], "utf-8").splitlines()[-1][:_LONGEST_REASON]
                self._groups.abort(f"its task raised {cause}")
                if keep:
                    values[number] = _Failed(reply)
                self._await_messages()
            self._controller.node.reply(request, reply, True)
        self._busy = False

    def _run_task(self, fn: Any, args: Any, kwargs: Any, definitions: dict[str, Any]) -> Any:
        if self._main_module is not None:
            self._main_module.define(definitions)
        return fn(*args, **kwargs)

    def _send(self, message: Any) -> None:
        if not self._config.takes_messages:
            raise Error("nobody would get this message: the Session has no on_message")
        self._controller.call(protocol.MESSAGE, message)

    def _await_messages(self) -> None:
        if (last := self._controller.last_message) is not None:
            last.wait(None)
