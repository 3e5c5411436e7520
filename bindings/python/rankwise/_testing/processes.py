"""Runs one rank's function in a process of its own, and collects how it ended."""

import contextlib
import dataclasses
import faulthandler
import gc
import inspect
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from rankwise._rpc.pickling import CodePickler

_BOOTSTRAP = (
    "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(file); "
    "pickle.load(file)()"
)


@dataclasses.dataclass
class Outcome:
    """How one rank ended."""

    rank: int
    value: Any = None
    """What its function returned."""
    error: BaseException | None = None
    """What its function raised, if that can be pickled."""
    traceback: str = ""
    """Where it raised, or where it was when its time ran out."""
    exit_code: int = 0
    """That of its process. It is negative for a signal."""
    timed_out: bool = False
    skipped: str = ""
    """The reason that its function gave to `pytest.skip`."""

    @property
    def ok(self) -> bool:
        """Whether the function returned, and the process then ended well."""
        return not (self.traceback or self.exit_code or self.timed_out)

    def __str__(self) -> str:
        if self.timed_out:
            return f"rank {self.rank} ran out of time:\n{self.traceback}"
        if self.traceback:
            return f"rank {self.rank} raised:\n{self.traceback}"
        return f"rank {self.rank} ended with exit code {self.exit_code}"


Outcome.__module__ = "rankwise.testing"


class RankProcess(contextlib.AbstractContextManager["RankProcess"]):
    """As a context manager, it kills the process at the end. Its files lie in `folder`."""

    def __init__(
        self,
        rank: int,
        body: Callable[[], object],
        folder: Path,
        timeout: float,
        fork: bool,
        owner: object,
    ) -> None:
        """`owner` is the user's function, whose module a new interpreter need not import."""
        self._rank, self._stem = rank, folder / str(rank)
        main = _Main(rank, body, self._stem, timeout)
        self._forked = multiprocessing.get_context("fork").Process(target=main) if fork else None
        if self._forked is not None:
            self._forked.start()
            return
        task = self._stem.with_suffix(".task")
        task.write_bytes(pickle.dumps(sys.path) + _dumps_with_module_of(main, owner))
        self._spawned = subprocess.Popen([sys.executable, "-c", _BOOTSTRAP, task])

    def __exit__(self, *_: object) -> None:
        (self._forked or self._spawned).kill()
        self._wait(None)
        if self._forked is not None:
            self._forked.close()

    def outcome(self, timeout: float) -> Outcome:
        code = self._wait(timeout)
        result, stacks = self._stem.with_suffix(".result"), self._stem.with_suffix(".stacks")
        outcome = Outcome(self._rank)
        if result.exists():
            outcome, error = pickle.loads(result.read_bytes())
            with contextlib.suppress(Exception):  # The traceback will do.
                outcome.error = pickle.loads(error)
        dump = stacks.read_text() if stacks.exists() else ""
        outcome.exit_code, outcome.timed_out = code or 0, code is None or bool(dump)
        outcome.traceback += dump
        if not result.exists() and outcome.ok:
            outcome.traceback = "The process exited before its function had returned."
        return outcome

    def _wait(self, timeout: float | None) -> int | None:
        if self._forked is not None:
            self._forked.join(timeout)
            return self._forked.exitcode
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._spawned.wait(timeout)
        return self._spawned.returncode


@dataclasses.dataclass
class _Main:
    rank: int
    body: Callable[[], object]
    stem: Path
    timeout: float

    def __call__(self) -> None:
        gc.freeze()  # Otherwise the collector would copy every page of a parent's objects.
        stacks = os.open(self.stem.with_suffix(".stacks"), os.O_WRONLY | os.O_CREAT)
        # It stays valid if the function changes its mounts or its root.
        folder = os.open(self.stem.parent, os.O_DIRECTORY)
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=stacks)
        try:
            data = _dumps((Outcome(self.rank, self.body()), b""))
        except BaseException as error:
            outcome, pickled = Outcome(self.rank, traceback=traceback.format_exc()), b""
            if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
                outcome.skipped = error.msg or "a rank has skipped the test"
            with contextlib.suppress(Exception):
                pickled = _dumps(error)
            data = _dumps((outcome, pickled))
        # A rank may be killed at any moment, and must not leave half a result.
        name = self.stem.name
        with open(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=folder), "wb") as file:
            file.write(data)
        os.rename(name, f"{name}.result", src_dir_fd=folder, dst_dir_fd=folder)


def _dumps(value: object) -> bytes:
    CodePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _dumps_with_module_of(value: object, owner: object) -> bytes:
    """A test's module may not be importable, and only its code here has pytest's assertions."""
    module = inspect.getmodule(getattr(owner, "func", owner))
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return _dumps(value)
    cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(value)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
