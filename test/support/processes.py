"""Starts processes for the tests and the benchmarks, and makes sure that they end."""

import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import shlex
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

context = multiprocessing.get_context("fork")


class ProcessError(Exception):
    """A process hung, crashed or saw something wrong."""


def rank_variables(rank: int, size: int, address: str, port: int) -> dict[str, str]:
    """Returns the variables that a launcher would give the rank."""
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()}


class Child(contextlib.AbstractContextManager["Child"]):
    """A forked process that runs `body(pipe)`. As a context manager, it is killed at the end.

    Its last message is what `body` returns. If `body` raises, or the child is silent for `timeout`
    seconds, receiving raises ProcessError.
    """

    def __init__(self, name: str, body: Callable[[Connection], object], timeout: float) -> None:
        def main() -> None:
            gc.freeze()  # Otherwise the collector would copy every page of the parent's objects.
            try:
                theirs.send(body(theirs))
            except BaseException:
                theirs.send(ProcessError(f"{name} raised:\n{traceback.format_exc()}"))

        self.name, self._timeout = name, timeout
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=main)
        self._process.start()
        theirs.close()
        assert self._process.pid is not None
        self.pid: int = self._process.pid

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()

    def send(self) -> None:
        """Ends the child's `pipe.recv()`."""
        self._pipe.send(None)

    def receive(self) -> Any:
        try:
            return self._next_message()
        except (EOFError, ConnectionResetError):
            self._process.join(self._timeout)
            raise ProcessError(f"{self.name} ended with {self._process.exitcode}") from None

    def require_no_message(self) -> None:
        """Raises ProcessError if the child has raised, ended or sent anything. It does not wait."""
        if self._pipe.poll():
            raise ProcessError(f"{self.name} sent {self.receive()!r}")

    def request(self) -> Any:
        self.send()
        return self.receive()

    def result(self, exit_code: int = 0) -> Any:
        """Requires the child to end with that code. Returns its last message, if it sent one."""
        value = None
        with contextlib.suppress(EOFError, ConnectionResetError):
            value = self._next_message()
        self._process.join(self._timeout)
        if self._process.exitcode != exit_code:
            raise ProcessError(f"{self.name} has exit code {self._process.exitcode}")
        return value

    def _next_message(self) -> Any:
        if not self._pipe.poll(self._timeout):
            raise ProcessError(f"{self.name} hangs")
        if isinstance(message := self._pipe.recv(), ProcessError):
            raise message
        return message


@contextlib.contextmanager
def running(
    command: Sequence[object], grace: float = 0, **options: Any
) -> Iterator["subprocess.Popen[Any]"]:
    """Starts a command, and kills it at the end. With `grace` seconds, it gets SIGTERM first."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            if grace:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
            process.kill()


class Command(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str] = {}  # These are added to the caller's environment.


def run(*commands: Command, timeout: float | None = None) -> str:
    """Runs the commands side by side, and returns their standard output. All must succeed."""
    with contextlib.ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+")) for _ in range(2))
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(len(commands)))
        exits = []
        for words, variables in commands:
            # After SIGKILL, an MPI launcher would leave its ranks spinning.
            process = running(words, 10, env={**os.environ, **variables}, **streams)
            exits.append(pool.submit(stack.enter_context(process).wait))
        try:
            codes = (each.result() for each in concurrent.futures.as_completed(exits, timeout))
            problem = "failed" if any(codes) else ""
        except concurrent.futures.TimeoutError:
            problem = f"took over {timeout:g} s"
        stdout.seek(0)
        stderr.seek(0)
        if problem:
            output = stdout.read()[-3000:] + stderr.read()[-3000:]
            raise ProcessError(f"{shlex.join(commands[0].words)} {problem}\n{output}")
        return str(stdout.read())
