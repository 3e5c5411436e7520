"""The Session and its Refs, as the controller's program sees them."""

import concurrent.futures
import secrets
import socket
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankwise import _native
from rankwise._core.arguments import Time, integer, positive, seconds
from rankwise._core.group import Group
from rankwise._core.world import DEFAULT
from rankwise._launch.job_spec import LOOPBACK
from rankwise._rpc.futures import Future
from rankwise._rpc.pickling import Parts, ScriptDefinitions, dumps
from rankwise._session import spawn
from rankwise._session.controller import SHUTDOWN_SECONDS, Controller, wait_for
from rankwise._session.executor import value_of
from rankwise._session.results import Calls

_USUAL_PORT = 29600


class Session:
    """One controller that drives workers. Any thread may use it.

    Make one with threads, processes, listen or attach. Each takes these options:

    - `num_groups`: the workers form that many equal subgroups.
    - `on_message`: gets what workers send, on one thread. If it needs two arguments, the sender's
      id comes first.
    - `backend` and `timeout`: those of the workers' groups. The timeout also limits the start.
    - `max_message_bytes`: the limit for a task, a result or a message, by default 16 GiB.

    As a context manager it shuts down at the end, as it does when it is dropped, and at exit.

    Tasks run in the same order everywhere, and each starts once all workers have finished the one
    before, so a pipeline's microbatches belong inside one task. Submitting waits only while 4096
    tasks or 256 MiB are queued. Ctrl-C ends the wait, not the task, unless the task's arrays were
    still being sent: then it fails.

    Values travel as in RPC, except that what the script defines always goes by value. So keep what
    must last in `state` or behind a `Ref`, not in globals. A task can pickle instances of the
    script's classes, as `torch.save` and the object collectives do, once it or an earlier task has
    brought the class along.

    **Errors.**

    - A task's exception is raised again with its traceback. Workers that wait for that one in a
      collective get an `AbortedError`. `submit_sync` raises the cause.
    - The Session stays usable, with its state. A task that raises fails every group of its worker,
      those that tasks made included. Failed groups are connected anew before the next task, without
      the messages that were not received.
    - The error of a `call` is raised by `Ref.get`, by a task that needs the `Ref`, or else by
      `sync()`. If none has, it is logged at shutdown, as is a `call` that the shutdown cuts short.
    - A worker's death fails all pending and later tasks with a `PeerLostError` that gives its id
      and its signal or exit code, until it is replaced. `Ref.get` still reaches the others. Workers
      exit when the controller dies.
    """

    __module__ = "rankwise"

    _controller: Controller

    def __init__(self) -> None:
        raise TypeError("make a Session with Session.threads, processes, listen or attach")

    @classmethod
    def threads(cls, n: int, **options: Any) -> "Session":
        """Workers as threads of this process. They get copies, as workers of any kind do."""
        return cls._open(spawn.threads(positive(n, "n"), spawn.Options(**options)))

    @classmethod
    def processes(cls, n: int, **options: Any) -> "Session":
        """Workers as new processes on this host. They do not run or import the main script."""
        return cls.listen(1, n, host=LOOPBACK, port=0, token=secrets.token_hex(32), **options)

    @classmethod
    def listen(
        cls,
        num_nodes: int,
        workers_per_node: int,
        host: str | None = None,
        port: int = _USUAL_PORT,
        token: str | bytes | None = None,
        **options: Any,
    ) -> "Session":
        """Starts the workers of node 0 here, and waits for the other nodes' `rankwise worker`.

        It listens on `host` alone if that is an IP address, and otherwise on every interface. The
        token is by default RANKWISE_TOKEN, or else the user's key file.
        """
        shape = positive(num_nodes, "num_nodes"), positive(workers_per_node, "workers_per_node")
        if integer(port, "port") == 0 and num_nodes > 1:
            raise ValueError("port=0 picks a port that the other nodes cannot know")
        address = socket.gethostname() if host is None else host, port
        return cls._open(spawn.nodes(*shape, *address, token, spawn.Options(**options)))

    @classmethod
    def attach(cls, group: Group | None = DEFAULT, **options: Any) -> "Session":
        """Collective. Makes workers of ranks that a launcher has started, the first included.

        Only the first rank returns. The others serve it, and raise SystemExit when it shuts down.
        The ranks are those of `group`, of the dimension of `rankwise run --drive`, or of the
        default group, which is formed if need be.

        With `--drive`, only the first rank along that dimension runs the script, and the others
        wait for its `attach()`. Before that, the script may call `rw.init_process_group()` and
        `rw.Mesh()`, but no other collective. The others know only the variables, so choose the
        backend with `RANKWISE_BACKEND`, and how long they wait with `RANKWISE_TIMEOUT`. In tasks,
        `rw.Mesh()` gives the launcher's mesh. Its groups across Sessions are not freed or repaired
        when a task raises.
        """
        return cls._open(spawn.attached(group, spawn.Options(**options)))

    @classmethod
    def _open(cls, controller: Controller) -> "Session":
        self = cls.__new__(cls)
        self._controller = controller
        weakref.finalize(self, controller.deferred.put, controller.close).atexit = False
        with controller.closed_on_failure():
            controller.form_groups()
        return self

    @property
    def num_workers(self) -> int:
        return self._controller.config.size

    @property
    def num_groups(self) -> int:
        return self._controller.config.num_groups

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> list[concurrent.futures.Future[Any]]:
        """Runs `fn` once on each worker, and returns a future for each.

        Tasks run in the same order everywhere, each once all workers have finished the one before.
        A Ref anywhere in the arguments becomes the worker's own value.
        """
        _, calls = self._controller.start(self._for_all(fn, args, kwargs), keep=False)
        return [
            Future(call, self._result, check=self._controller.require_free_thread) for call in calls
        ]

    def submit_sync(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """As submit, but returns the results by worker, or raises the error that came first."""
        self._controller.require_free_thread()
        _, calls = self._controller.start(self._for_all(fn, args, kwargs), keep=False)
        wait_for(calls)
        return self._controller.results.of_all(calls)

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Ref":
        """As submit, but the results stay on the workers. It does not wait for them.

        An error is raised by whatever needs the Ref, or else by sync().
        """
        return self._keep(self._for_all(fn, args, kwargs))

    def put(self, x: Any) -> "Ref":
        """Gives each worker a copy of `x`."""
        return self.call(_same, x)

    def scatter(self, x: Any) -> "Ref":
        """Gives each worker its part of an array or a list.

        With one row for each worker, worker w gets `x[w]`, and with a multiple of that, the w-th
        block of rows.
        """
        if isinstance(x, Mapping | str | bytes):
            raise TypeError(f"scatter takes an array or a list, not {type(x).__name__}")
        rows, rest = divmod(len(x), self.num_workers)
        if rest:
            raise ValueError(f"{len(x)} rows cannot be divided among {self.num_workers} workers")
        workers = range(self.num_workers)
        pieces = (x[w] if rows == 1 else x[w * rows : (w + 1) * rows] for w in workers)
        return self._keep([self._task(_same, (piece,), {}) for piece in pieces])

    def sync(self) -> None:
        """Waits for all tasks so far. Raises the first error behind a Ref that was not raised."""
        self.submit_sync(_same, None)
        if (error := self._controller.results.take_unreported()) is not None:
            raise error

    def replace_workers(self, timeout: Time | None = None) -> list[int]:
        """Starts a new process for each lost worker, and returns their ids. Tasks then run again.

        The others keep their state and their values. A Ref from before raises PeerLostError on a
        new worker. It waits for the tasks that are still running, and for a `rankwise worker` in
        place of each lost node, at most for `timeout`, which is by default the Session's.

        - The survivors keep their `state`, and a new worker's is empty.
        - The survivors keep the values of earlier `Ref`s. On a new worker, `Ref.get` and a task
          that needs one raise a `PeerLostError` that says how the value was lost.
        - `group`, `subgroup`, and the groups that tasks made from them work again, without the
          messages that were not received. One that a task made with a lost worker stays failed.
        - Tasks that the loss failed are not run again. A survivor may have run them.

        A new `rankwise worker` may be started on any host, before or after the call. If another
        worker dies meanwhile, or a new one cannot start, it may raise `PeerLostError`. After that
        or a timeout it can be called again. A Session of `attach` did not start its workers, so
        there it raises `Error` after a loss.
        """
        limit = self._controller.config.timeout if timeout is None else seconds(timeout)
        return self._controller.replace_workers(limit)

    def shutdown(self, timeout: Time = SHUTDOWN_SECONDS) -> None:
        """Lets the tasks finish for at most `timeout`, fails the rest, and ends the workers."""
        self._controller.close(seconds(timeout))

    def _task(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Parts:
        if not callable(fn):
            raise TypeError(f"a task must be callable, not {type(fn).__name__}")
        return dumps((fn, args, kwargs, ScriptDefinitions()), reducers={Ref: self._reduce})

    def _for_all(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> list[Parts]:
        return [self._task(fn, args, kwargs)] * self.num_workers

    def _keep(self, payloads: Sequence[Parts]) -> "Ref":
        return Ref(self, *self._controller.start(payloads, keep=True))

    def _reduce(self, ref: "Ref") -> Any:
        if ref._session is not self:
            raise ValueError("the Ref belongs to another Session")
        return value_of, (ref._key,)

    def _result(self, call: _native.RemoteCall) -> Any:
        """This is a method so that a pending future keeps the Session alive."""
        return self._controller.results.of_all([call])[0]

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.shutdown(SHUTDOWN_SECONDS if kind is None else 0)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Session cannot be pickled or sent to a worker; it belongs to its controller. "
            "Does a task use one, or an object that holds one?"
        )

    def __repr__(self) -> str:
        return f"<rankwise.Session of {self.num_workers} workers>"


class Ref:
    """A value on each of a Session's workers. They free it when the Ref is dropped."""

    __module__ = "rankwise"

    def __init__(self, session: Session, key: int, made_by: Calls) -> None:
        self._session, self._key, self._made_by = session, key, made_by

    def get(self, worker: int = 0) -> Any:
        """Returns a copy of that worker's value, as it is after the tasks so far."""
        if not 0 <= (number := integer(worker, "worker")) < (size := self._session.num_workers):
            raise ValueError(f"there is no worker {number}; the ids are 0 to {size - 1}")
        return self._session._controller.get(self._key, number, self._made_by)

    def __del__(self) -> None:
        self._session._controller.drop(self._key)

    def __reduce__(self) -> Any:
        raise TypeError("a Ref cannot be pickled or copied, except as part of its Session's tasks")


def _same(value: Any) -> Any:
    return value
