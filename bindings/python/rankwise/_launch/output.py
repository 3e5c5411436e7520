"""Takes what the ranks write to our standard streams and to their log files."""

import contextlib
import errno
import fcntl
import math
import os
import select
import struct
import termios
import time
import tty
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise._cli.common import CommandError, say
from rankwise._launch.async_writer import AsyncWriter
from rankwise._launch.line_merger import LineMerger, Source

_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 13
_TAIL_LINES = 20
# No pipe holds more. The limit is for a rank's child that goes on writing.
_DRAIN_BYTES = 1 << 20
# A host has only a few thousand pseudo-terminals.
_MOST_TERMINALS = 256


@dataclass(frozen=True)
class OutputOptions:
    prefix: bool | None = None
    """By default, all is prefixed but a standard output that goes its own way as data."""
    ranks: Container[int] | None = None
    local_ranks: Container[int] | None = None
    log_dir: Path | None = None


class Output:
    """Leaves the ranks our own streams."""

    lost = False
    """Whether something could not be written."""
    deserted = False
    """Whether the reader has left."""

    @contextlib.contextmanager
    def streams(self, rank: int, local_rank: int) -> Iterator[tuple[int | None, int | None]]:
        """A standard output and error for the rank that is about to start."""
        yield None, None

    def descriptors(self) -> list[int]:
        """Those that are readable when pump() has something to do."""
        return []

    def pump(self) -> float:
        """Returns the time at which it wants to be called again."""
        return math.inf

    def last_words(self, rank: int) -> bytes:
        return b""

    def reveal(self, rank: int) -> None:
        """Shows the last words of a rank that is filtered out."""

    def resize(self) -> None:
        """The terminal's size has changed."""

    def end_attempt(self) -> None:
        """The ranks are gone."""

    def say(self, message: str) -> None:
        say(message)

    @property
    def flushed(self) -> bool:
        return True


class _Sink:
    """One of our streams, and the channels that lead to it."""

    def __init__(self, descriptor: int, prefixed: bool, wake: Callable[[], None]) -> None:
        self.terminal = os.isatty(descriptor)
        self.prefixed = prefixed
        self.writer = AsyncWriter(descriptor, wake)
        exact = not prefixed and not self.terminal
        self.lines = LineMerger(self.writer.write, terminal=self.terminal, exact=exact)
        self.epoll = select.epoll()


@dataclass(eq=False)
class _Channel:
    """From a rank to a sink."""

    rank: int
    descriptor: int
    sink: _Sink
    writers: list[tuple[LineMerger, Source]]


class Relay(Output):
    def __init__(self, showing: OutputOptions, wake: Callable[[], None]) -> None:
        self._showing = showing
        self._errors = _Sink(2, showing.prefix is not False, wake)
        self._sinks = [self._errors]
        # With one channel for both, a rank's lines stay in order.
        if not os.path.sameopenfile(1, 2):
            prefixed = os.isatty(1) if showing.prefix is None else showing.prefix
            self._sinks.insert(0, _Sink(1, prefixed, wake))
        self._channels: dict[int, _Channel] = {}
        self._logs: dict[int, LineMerger] = {}
        self._tails: dict[int, bytes] = {}
        self._hidden: set[int] = set()
        self._complaints: set[str] = set()

    @contextlib.contextmanager
    def streams(self, rank: int, local_rank: int) -> Iterator[tuple[int | None, int | None]]:
        filters = ((self._showing.ranks, rank), (self._showing.local_ranks, local_rank))
        shown = all(wanted is None or number in wanted for wanted, number in filters)
        if not shown:
            self._hidden.add(rank)
        self._tails[rank] = b""
        if self._showing.log_dir is not None and rank not in self._logs:
            self._logs[rank] = self._open_log(self._showing.log_dir / f"rank-{rank}.log")
        with contextlib.ExitStack() as stack:
            ends = []
            for sink in self._sinks:
                terminal = sink.terminal and local_rank < _MOST_TERMINALS
                ours, theirs = os.openpty() if terminal else os.pipe()
                stack.callback(os.close, theirs)
                if terminal:
                    tty.setraw(theirs)
                self._add(rank, ours, sink, shown)
                ends.append(theirs)
            yield ends[0], ends[-1]

    def descriptors(self) -> list[int]:
        return [sink.epoll.fileno() for sink in self._sinks if not sink.writer.congested]

    def pump(self) -> float:
        for sink in self._sinks:
            if sink.writer.error is not None:
                self._abandon(sink, sink.writer.error)
            if not sink.writer.congested:
                for descriptor, _ in sink.epoll.poll(0, 64):
                    self._read(self._channels[descriptor])
        everywhere = [*(sink.lines for sink in self._sinks), *self._logs.values()]
        for lines in everywhere:
            lines.tick(time.monotonic())
        return min(lines.next_due for lines in everywhere)

    def last_words(self, rank: int) -> bytes:
        for channel in [each for each in self._channels.values() if each.rank == rank]:
            self._drain(channel)
        return self._tails[rank]

    def reveal(self, rank: int) -> None:
        if rank in self._hidden and (lines := self._tails[rank].split(b"\n")) != [b""]:
            writer = Source(_prefix(rank))
            self._errors.lines.feed(writer, b"\n".join(lines[-_TAIL_LINES - 1 :]), 0)
            self._errors.lines.end(writer)

    def resize(self) -> None:
        for channel in self._channels.values():
            _fit(channel)

    def end_attempt(self) -> None:
        for channel in list(self._channels.values()):
            self._drain(channel)
        for channel in list(self._channels.values()):
            self._close(channel)

    def say(self, message: str) -> None:
        self._errors.lines.feed(Source(), os.fsencode(f"rankwise: {message}\n"), 0)

    @property
    def flushed(self) -> bool:
        return all(sink.writer.flushed for sink in self._sinks)

    def _open_log(self, path: Path) -> LineMerger:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("ab")
        except OSError as error:
            raise CommandError(f"--log-dir: cannot write {path}: {error.strerror}") from error

        def write(data: bytes) -> None:
            try:
                file.write(data)
                file.flush()
            except OSError as error:
                self._complain(f"cannot write {path}: {error.strerror}")

        return LineMerger(write)

    def _add(self, rank: int, descriptor: int, sink: _Sink, shown: bool) -> None:
        writers = [(self._logs[rank], Source())] if rank in self._logs else []
        if shown:
            writers.append((sink.lines, Source(_prefix(rank) * sink.prefixed, rank == 0)))
        channel = self._channels[descriptor] = _Channel(rank, descriptor, sink, writers)
        os.set_blocking(descriptor, False)
        sink.epoll.register(descriptor, select.EPOLLIN)
        _fit(channel)

    def _read(self, channel: _Channel) -> int:
        try:
            data = os.read(channel.descriptor, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # That is how a pseudo-terminal ends.
            data = b""
        if not data:
            self._close(channel)
            return 0
        if channel.sink is self._errors:
            self._tails[channel.rank] = (self._tails[channel.rank] + data)[-_TAIL_BYTES:]
        for lines, writer in channel.writers:
            lines.feed(writer, data, time.monotonic())
        return len(data)

    def _drain(self, channel: _Channel) -> None:
        left = _DRAIN_BYTES
        while left > 0 and (count := self._read(channel)):
            left -= count

    def _close(self, channel: _Channel) -> None:
        for lines, writer in channel.writers:
            lines.end(writer)
        channel.sink.epoll.unregister(channel.descriptor)
        os.close(self._channels.pop(channel.descriptor).descriptor)

    def _abandon(self, sink: _Sink, error: OSError) -> None:
        """If the reader has left, as `head` does, the ranks learn it as they would without us."""
        if error.errno == errno.EPIPE:
            self.deserted = True
            for channel in [each for each in self._channels.values() if each.sink is sink]:
                self._close(channel)
        elif not sink.terminal:
            self._complain(f"cannot write the ranks' output: {error.strerror}")

    def _complain(self, message: str) -> None:
        self.lost = True
        if message not in self._complaints:
            self._complaints.add(message)
            self.say(message)


def _prefix(rank: int) -> bytes:
    return b"[%d] " % rank


def _fit(channel: _Channel) -> None:
    """Makes a rank's terminal as wide as ours is beside the prefix, so that a bar does not wrap."""
    with contextlib.suppress(OSError):  # It is a pipe.
        columns, rows = os.get_terminal_size(channel.sink.writer.descriptor)
        columns = max(columns - len(_prefix(channel.rank)) * channel.sink.prefixed, 0)
        fcntl.ioctl(channel.descriptor, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
