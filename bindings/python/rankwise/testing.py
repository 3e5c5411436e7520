"""Tests distributed code: runs a function on several ranks, each a process of this host.

```python
def test_mean():
    assert rw.testing.Job(3).run(lambda group: group.all_reduce(group.rank, "avg")) == [1] * 3
```
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from rankwise import _native
from rankwise._core.arguments import Time, positive, seconds
from rankwise._core.group import Group
from rankwise._core.world import destroy_process_group, init_process_group
from rankwise._testing.processes import Outcome, RankProcess

__all__ = ["Delay", "Job", "JobFailed", "Kill", "Outcome"]

_GRACE_SECONDS = 10
"""A rank ends itself when its time is up. One that is stopped or slow to start is killed later."""


@dataclasses.dataclass(frozen=True)
class Kill:
    """Kills a rank with SIGKILL as it begins a call. Its calls on all groups count, from 1."""

    rank: int
    at_call: int


@dataclasses.dataclass(frozen=True)
class Delay:
    """Holds a rank up as it begins a call. Its calls on all groups count, from 1."""

    rank: int
    at_call: int
    seconds: float


class JobFailed(AssertionError):
    """Some rank raised, died or ran out of time. The message has the traceback of each."""

    def __init__(self, message: str, outcomes: list[Outcome]) -> None:
        super().__init__(message)
        self.outcomes = outcomes


class Job:
    """Describes `size` ranks. Each run starts new processes, and leaves none behind.

    `timeout` limits each rank's whole run, and `environment` is added to its variables. The ranks
    are new interpreters, which get the function by cloudpickle. `start_method="fork"` is much
    quicker, but is safe only while this process has no threads, as torch and JAX start.
    """

    def __init__(
        self,
        size: int,
        backend: str = "auto",
        *,
        faults: Iterable[Kill | Delay] = (),
        timeout: Time = 60,
        environment: Mapping[str, str] | None = None,
        start_method: Literal["spawn", "fork"] = "spawn",
    ) -> None:
        if start_method not in ("spawn", "fork"):
            raise ValueError(f'start_method must be "spawn" or "fork", not {start_method!r}')
        self.size, self.backend = positive(size, "size"), backend
        self._faults, self._timeout = list(faults), seconds(timeout)
        self._environment, self._fork = dict(environment or {}), start_method == "fork"
        self._meeting: dict[str, str] = {}
        for fault in self._faults:
            if not 0 <= fault.rank < size or fault.at_call < 1:
                raise ValueError(f"{fault} needs a rank from 0 to {size - 1}, and a call from 1 on")

    def run(self, function: Callable[[Group], Any], **options: Any) -> list[Any]:
        """Returns each rank's `function(group)`, or None for a rank that a Kill has ended.

        The group is the default one, made with `options`. Raises JobFailed if a rank fails.
        """
        return self.check(self.outcomes(function, **options))

    def outcomes(self, function: Callable[[Group], Any], **options: Any) -> list[Outcome]:
        """As `run`, but returns how each rank ended, and raises nothing for a failure."""
        return self._launch(functools.partial(_in_group, function, options), function)

    def launch(
        self, function: Callable[[int], Any], ranks: Iterable[int] | None = None
    ) -> list[Outcome]:
        """Runs `function(rank)` with a launcher's variables set, for code that makes its own group.

        It starts only `ranks`, if those are given.
        """
        return self._launch(function, function, ranks)

    def check(self, outcomes: list[Outcome], killed: Iterable[int] = ()) -> list[Any]:
        """Returns the values, or raises JobFailed. Ranks in `killed` must have died of SIGKILL.

        If a rank has called `pytest.skip`, so does this.
        """
        __tracebackhide__ = True
        if reason := next((each.skipped for each in outcomes if each.skipped), None):
            importlib.import_module("pytest").skip(reason)
        victims = {*killed, *(fault.rank for fault in self._faults if isinstance(fault, Kill))}
        problems = []
        for each in outcomes:
            was_killed = each.exit_code == -signal.SIGKILL and not each.traceback
            if each.rank in victims and each.ok:
                problems.append(f"rank {each.rank} was to be killed, but ended before that")
            elif not (was_killed if each.rank in victims else each.ok):
                problems.append(str(each))
        if problems:
            raise JobFailed("\n".join(f"--- {problem}" for problem in problems), outcomes)
        return [each.value for each in outcomes]

    def variables(self, rank: int) -> dict[str, str]:
        """Returns the environment variables that a rank gets. A subclass can change them."""
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.size}
        return {
            **{name: str(value) for name, value in place.items()},
            **self._meeting,
            "RANKWISE_BACKEND": self.backend,
            **self._environment,
        }

    def enter(self, rank: int) -> None:
        """Makes the current process that rank. A subclass can prepare more."""
        os.environ.update(self.variables(rank))

    def _main(self, function: Callable[[int], Any], rank: int) -> Any:
        self.enter(rank)
        if faults := [fault for fault in self._faults if fault.rank == rank]:
            _native.plan_faults({each.at_call: getattr(each, "seconds", None) for each in faults})
        return function(rank)

    def _launch(
        self, function: Callable[[int], Any], owner: object, ranks: Iterable[int] | None = None
    ) -> list[Outcome]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-test-")))
            self._meeting = stack.enter_context(_meeting_place())
            processes = []
            for rank in range(self.size) if ranks is None else ranks:
                main = functools.partial(self._main, function, rank)
                process = RankProcess(rank, main, folder, self._timeout, self._fork, owner)
                processes.append(stack.enter_context(process))
            end = time.monotonic() + self._timeout + _GRACE_SECONDS
            return [process.outcome(max(end - time.monotonic(), 0)) for process in processes]


def _in_group(function: Callable[[Group], Any], options: dict[str, Any], _rank: int) -> Any:
    with init_process_group(**options) as group:
        result = function(group)
    destroy_process_group()  # After a shrink, the default group is another one.
    return result


@contextlib.contextmanager
def _meeting_place() -> Iterator[dict[str, str]]:
    """The port stays bound, so that the kernel gives it to nobody else. Rank 0 listens on it."""
    with socket.socket() as holder:
        holder.bind(("", 0))
        # Set before the bind, this would let the kernel pick a port that another job has reserved.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        yield {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(holder.getsockname()[1]),
            "RANKWISE_TOKEN": secrets.token_hex(16),
        }
