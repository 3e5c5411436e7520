"""Starts, signals and reaps the processes of a node's ranks.

Each rank leads a process group. So one signal reaches everything that the rank started, and the
terminal's Ctrl-C reaches only the launcher, which forwards it once.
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
import socket
import subprocess
import sys
import termios
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

from rankwise import _environment as env
from rankwise._launch import cpus, reaper
from rankwise._launch.discovery import stat_fields
from rankwise._launch.errors import NOT_EXECUTABLE, NOT_FOUND, CommandError

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def base_environment(ranks: int) -> dict[str, str]:
    # With buffering, a rank that is killed would lose its last output.
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(cpus.threads_each(ranks))}
    return defaults | env.inherited()


def exec_command(command: list[str], variables: Mapping[str, str] | None = None) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would pass on.
    if variables is None:
        os.execvp(command[0], command)
    os.execvpe(command[0], command, variables)


class Exit(NamedTuple):
    rank: int
    pid: int
    status: int  # The exit code, or minus the signal.

    def describe(self, noun: str, with_host: bool) -> str:
        host = f"{socket.gethostname()}, " if with_host else ""
        who = f"{noun} {self.rank} ({host}pid {self.pid})"
        if self.status >= 0:
            return f"{who} exited with code {self.status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"{who} was killed by {names.get(-self.status, f'signal {-self.status}')}"


class RankProcesses:
    def __init__(self) -> None:
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._groups: dict[int, int] = {}  # The rank of each process group that is not empty.
        self._pidfds: dict[int, int] = {}

    @contextlib.contextmanager
    def managed(self) -> Iterator[None]:
        """Inside the block, this object owns every child of the process. No rank outlives it."""
        # The random part is in the name, so that the ranks of a nested launcher have both markers.
        self._marker = f"RANKWISE_LAUNCH_{secrets.token_hex(8).upper()}"
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._marker],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Orphans of the ranks become our children, so we learn when a process group has emptied.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # Each rank takes a few of our descriptors.
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1], self._file_limit[1]))
        try:
            with select.epoll() as self._exit_order:
                yield
        finally:
            self.send(signal.SIGKILL)
            self._reaper.communicate()
            self._running.clear()
            self._groups.clear()
            while self._pidfds:
                os.close(self._pidfds.popitem()[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            _prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    @property
    def running(self) -> list[int]:
        return [rank for rank, _ in self._running.values()]

    @property
    def pids(self) -> dict[int, int]:
        """Maps each running rank to the process that was started for it."""
        return {rank: pid for pid, (rank, _) in self._running.items()}

    @property
    def all_gone(self) -> bool:
        """Whether the ranks and the processes that they started have all ended."""
        return not self._groups

    def are_stopped(self, ranks: Collection[int]) -> bool:
        pids = (pid for rank, pid in self.pids.items() if rank in ranks)
        return all(stat_fields(pid)[0] == b"T" for pid in pids)

    def start(
        self,
        rank: int,
        command: Sequence[str],
        variables: Mapping[str, object],
        streams: Sequence[int] = (),
        affinity: Sequence[int] = (),
        has_input: bool = False,
    ) -> int:
        """Returns the pid. The first of `streams` is the standard output, and the last stderr."""
        launcher = os.getpid()
        try:
            process = subprocess.Popen(
                command,
                env={name: str(value) for name, value in {**variables, self._marker: 1}.items()},
                stdin=None if has_input else subprocess.DEVNULL,
                stdout=streams[0] if streams else None,
                stderr=streams[-1] if streams else None,
                # Only what we inherited is inheritable, such as the /dev/fd/63 of a shell's <(...).
                close_fds=False,
                preexec_fn=lambda: _prepare_rank(launcher, self._file_limit, affinity),
            )
        except OSError as error:
            raise _cannot_start(rank, command[0], error) from error
        self._running[process.pid] = rank, process
        self._groups[process.pid] = rank
        # Without pidfds (before Linux 5.3), exits that are found together stay in rank order.
        with contextlib.suppress(AttributeError, OSError):
            self._pidfds[process.pid] = os.pidfd_open(process.pid)
            self._exit_order.register(self._pidfds[process.pid], select.EPOLLIN)
        self._tell_reaper(process.pid)
        return process.pid

    def send(self, number: signal.Signals, only: Collection[int] | None = None) -> None:
        for group, rank in self._groups.items():
            if only is None or rank in only:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)

    def spare_daemons(self) -> None:
        """Lets the processes that have left their rank's process group outlive the job."""
        self._tell_reaper(0)

    def reap(self) -> list[Exit]:
        """Returns the ranks that have ended since the last call, earliest first."""
        if self.all_gone:
            return []
        exits = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0] != 0:
                pid, status = child
                if pid in self._running:
                    rank, process = self._running.pop(pid)
                    process.returncode = os.waitstatus_to_exitcode(status)
                    exits.append(Exit(rank, pid, process.returncode))
        # The kernel may give the id of an empty group to an unrelated process.
        for group in self._groups.keys() - self._running.keys():
            try:
                os.killpg(group, 0)
            except (ProcessLookupError, PermissionError):
                del self._groups[group]
                self._tell_reaper(-group)
        # waitpid reports children in the order of their starts, and epoll in that of their exits.
        order = {pidfd: place for place, (pidfd, _) in enumerate(self._exit_order.poll(0))}
        exits.sort(key=lambda ended: order.get(self._pidfds.get(ended.pid, -1), 0))
        for pid in self._pidfds.keys() - self._running.keys():
            os.close(self._pidfds.pop(pid))
        return exits

    def _tell_reaper(self, group: int) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % group)


def _prepare_rank(launcher: int, file_limit: tuple[int, int], affinity: Sequence[int]) -> None:
    """Runs between fork and exec."""
    os.setpgid(0, 0)
    if affinity:
        os.sched_setaffinity(0, affinity)
    # A background process group is stopped when it reads its controlling terminal, but may read
    # any other. setsid would drop the terminal too, but where the kernel schedules by session, a
    # rank that yields its core would no longer yield it to a peer.
    with contextlib.suppress(OSError):
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    resource.setrlimit(resource.RLIMIT_NOFILE, file_limit)
    # This covers the moment before the reaper knows the rank, and a reaper that is killed with us.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != launcher:
        os._exit(1)


def _cannot_start(rank: int, program: str, error: OSError) -> CommandError:
    if error.errno == errno.ENOENT:
        return CommandError(f"cannot run {program!r}: its interpreter is missing", NOT_FOUND)
    if error.errno == errno.ENOEXEC:
        problem = "it is not a program for this machine, and has no #! line"
        return CommandError(f"cannot run {program!r}: {problem}", NOT_EXECUTABLE)
    return CommandError(f"cannot start rank {rank} of {program!r}: {error.strerror}")
