"""The processes of a job: starting, signalling and reaping them.

Each rank leads a process group, so one signal reaches everything that it started, and the
terminal's Ctrl-C reaches only the launcher, which passes it on once.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import secrets
import select
import signal
import subprocess
import sys
import termios
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankwise._cli.common import NOT_EXECUTABLE, NOT_FOUND, CommandError
from rankwise._launch import reaper
from rankwise._launch.discovery import stat_fields

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


class Exit(NamedTuple):
    """How a rank ended."""

    rank: int
    pid: int
    status: int
    """The exit code, or minus the signal."""


class RankProcesses:
    """While entered, owns every child of this process. None of the ranks outlives it."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._groups: set[int] = set()
        self._group_of: dict[int, int] = {}

    def __enter__(self) -> "RankProcesses":
        self._order = _ExitOrder()
        # In the name, so that the ranks of a launcher that a rank starts have both marks.
        self._mark = f"RANKWISE_LAUNCH_{secrets.token_hex(8).upper()}"
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._mark],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Orphans of the ranks become our children, so we learn when a process group has emptied.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # Each rank takes a few of our descriptors.
        self._files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._files[1], self._files[1]))
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        self._guard.communicate()
        self._order.close()
        self._running.clear()
        self._groups.clear()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._files)
        _prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    @property
    def running(self) -> list[int]:
        """The ranks that have not ended."""
        return [rank for rank, _ in self._running.values()]

    @property
    def all_gone(self) -> bool:
        """Whether the ranks have ended, and the processes that they started too."""
        return not self._running and not self._groups

    @property
    def all_stopped(self) -> bool:
        """Whether all ranks that have not ended are stopped, as by SIGSTOP."""
        return all(stat_fields(pid)[0] == b"T" for pid in self._running)

    def start(
        self,
        rank: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        streams: tuple[int | None, int | None],
        cpus: Sequence[int],
    ) -> None:
        """With no `cpus`, it may use all of ours."""
        launcher = os.getpid()
        try:
            process = subprocess.Popen(
                command,
                env={**environment, self._mark: "1"},
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=streams[0],
                stderr=streams[1],
                # Only what we inherited is inheritable, such as the /dev/fd/63 of a shell's <(...).
                close_fds=False,
                preexec_fn=lambda: _prepare_rank(launcher, self._files, cpus),
            )
        except OSError as error:
            raise _cannot_start(rank, command[0], error) from error
        self._running[process.pid] = rank, process
        self._groups.add(process.pid)
        self._group_of[rank] = process.pid
        self._order.watch(process.pid)
        self._tell_guard(process.pid)

    def send(self, number: signal.Signals, only: Sequence[int] | None = None) -> None:
        """Signals every rank or some, and the processes that they started."""
        groups = self._groups if only is None else self._groups & {*map(self._group_of.get, only)}
        for group in groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def leave_daemons(self) -> None:
        """Lets the processes that have left their rank's group live on."""
        self._tell_guard(0)

    def reap(self) -> list[Exit]:
        """Returns the ranks that have ended since the last call, earliest first."""
        if self.all_gone:
            return []
        exits = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0] != 0:
                pid, status = child
                if pid in self._running:
                    rank, process = self._running.pop(pid)
                    process.returncode = os.waitstatus_to_exitcode(status)
                    exits[pid] = Exit(rank, pid, process.returncode)
        # The number of an empty group may be given to a stranger.
        for group in self._groups - self._running.keys():
            try:
                os.killpg(group, 0)
            except (ProcessLookupError, PermissionError):
                self._groups.remove(group)
                self._tell_guard(-group)
        return [exits[pid] for pid in self._order.sort(list(exits))]

    def _tell_guard(self, group: int) -> None:
        assert self._guard.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._guard.stdin.write(b"%d\n" % group)


class _ExitOrder:
    """waitpid reports children in the order of their births; epoll, of their deaths."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._descriptors: dict[int, int] = {}

    def watch(self, pid: int) -> None:
        # Without pidfds (before Linux 5.3), exits that are found together stay in rank order.
        with contextlib.suppress(AttributeError, OSError):
            self._descriptors[pid] = os.pidfd_open(pid)
            self._epoll.register(self._descriptors[pid], select.EPOLLIN)

    def sort(self, pids: list[int]) -> list[int]:
        """Orders processes that have ended, and forgets them."""
        places = {descriptor: place for place, (descriptor, _) in enumerate(self._epoll.poll(0))}
        ordered = sorted(pids, key=lambda pid: places.get(self._descriptors.get(pid, -1), 0))
        for pid in self._descriptors.keys() & pids:
            os.close(self._descriptors.pop(pid))
        return ordered

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
        self._epoll.close()


def _prepare_rank(launcher: int, files: tuple[int, int], cpus: Sequence[int]) -> None:
    """Runs between fork and exec."""
    os.setpgid(0, 0)
    if cpus:
        os.sched_setaffinity(0, cpus)
    # A background process group is stopped when it reads its controlling terminal, but may read
    # any other. setsid would drop the terminal too, but where the kernel schedules by session, a
    # rank that yields its core would no longer yield it to a peer.
    with contextlib.suppress(OSError):
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    resource.setrlimit(resource.RLIMIT_NOFILE, files)
    # This covers the moment before the guard knows the rank, and a guard that is killed with us.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != launcher:
        os._exit(1)


def _cannot_start(rank: int, program: str, error: OSError) -> CommandError:
    if error.errno == errno.ENOENT:
        return CommandError(f"cannot run {program!r}: its interpreter is missing", NOT_FOUND)
    if error.errno == errno.ENOEXEC:
        return CommandError(
            f"cannot run {program!r}: it is not a program for this machine, and has no #! line",
            NOT_EXECUTABLE,
        )
    return CommandError(f"cannot start rank {rank} of {program!r}: {error.strerror}")
