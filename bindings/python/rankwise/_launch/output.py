"""Forwards the ranks' output to the launcher's standard streams and to log files."""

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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise._launch.async_writer import AsyncWriter
from rankwise._launch.errors import CommandError, say
from rankwise._launch.line_merger import LineMerger, Source

_READ_BYTES = 1 << 16
_BACKLOG_BYTES = 1 << 20
_TAIL_BYTES = 1 << 13
_TAIL_LINES = 20
# No pipe holds more than this. Without a limit, a rank's child could keep a drain going forever.
_DRAIN_BYTES = 1 << 20
# A host has only a few thousand pseudo-terminals.
_MOST_TERMINALS = 256


class OutputOptions(NamedTuple):
    prefix: bool | None = None
    show_ranks: Sequence[range] | None = None
    local_ranks_filter: Sequence[range] | None = None
    log_dir: Path | None = None


class _Sink:
    """One of the launcher's streams. Its epoll watches the channels that lead to it."""

    def __init__(self, descriptor: int, prefixed: bool, wake: Callable[[], None]) -> None:
        self.terminal = os.isatty(descriptor)
        self.prefixed = prefixed
        self.writer = AsyncWriter(descriptor, wake)
        exact = not prefixed and not self.terminal
        self.lines = LineMerger(self.writer.write, terminal=self.terminal, exact=exact)
        self.epoll = select.epoll()

    @property
    def has_room(self) -> bool:
        return self.writer.backlog <= _BACKLOG_BYTES


class _Channel(NamedTuple):
    """A pipe or pseudo-terminal that carries a rank's output to a sink."""

    rank: int
    descriptor: int
    sink: _Sink
    targets: list[tuple[LineMerger, Source]]


class Output:
    """Without options there are no sinks, and the ranks inherit the launcher's streams."""

    def __init__(self, options: OutputOptions | None, wake: Callable[[], None]) -> None:
        self.reader_left = False
        self._options = options or OutputOptions()
        self._sinks: list[_Sink] = []  # The last one is standard error.
        if options is not None:
            # If both streams go to one place, a single channel keeps a rank's lines in order.
            if not os.path.sameopenfile(1, 2):
                # A standard output that is redirected on its own may be data, so it gets no prefix.
                prefixed = os.isatty(1) if options.prefix is None else options.prefix
                self._sinks.append(_Sink(1, prefixed, wake))
            self._sinks.append(_Sink(2, options.prefix is not False, wake))
        self._channels: dict[int, _Channel] = {}
        self._logs: dict[int, LineMerger] = {}
        self._tails: dict[int, bytes] = {}
        self._hidden: set[int] = set()
        self.write_errors: set[str] = set()

    @contextlib.contextmanager
    def streams(self, rank: int, local_rank: int, has_input: bool) -> Iterator[list[int]]:
        """Yields a descriptor for each sink, which the rank that is about to start writes to."""
        options = self._options
        filters = (options.show_ranks, rank), (options.local_ranks_filter, local_rank)
        shown = all(runs is None or any(n in run for run in runs) for runs, n in filters)
        if not shown:
            self._hidden.add(rank)
        self._tails[rank] = b""
        if options.log_dir is not None and rank not in self._logs:
            self._logs[rank] = self._open_log(options.log_dir / f"rank-{rank}.log")
        with contextlib.ExitStack() as stack:
            ends = []
            for sink in self._sinks:
                terminal = sink.terminal and local_rank < _MOST_TERMINALS
                ours, theirs = os.openpty() if terminal else os.pipe()
                stack.callback(os.close, theirs)
                if terminal:
                    tty.setraw(theirs)
                self._add(rank, ours, sink, shown, has_input)
                ends.append(theirs)
            yield ends

    def descriptors(self) -> list[int]:
        """Returns the descriptors that become readable when pump() has something to do."""
        return [sink.epoll.fileno() for sink in self._sinks if sink.has_room]

    def pump(self) -> float:
        """Forwards the output that has arrived, and returns the time to call it again."""
        for sink in self._sinks:
            if sink.writer.error is not None:
                self._on_write_error(sink, sink.writer.error)
            if sink.has_room:
                for descriptor, _ in sink.epoll.poll(0, 64):
                    self._read(self._channels[descriptor])
        mergers = [*(sink.lines for sink in self._sinks), *self._logs.values()]
        for lines in mergers:
            lines.tick(time.monotonic())
        return min((lines.next_due for lines in mergers), default=math.inf)

    def stderr_tail(self, rank: int) -> bytes:
        for channel in [each for each in self._channels.values() if each.rank == rank]:
            self._drain(channel)
        return self._tails[rank]

    def show_hidden_tail(self, rank: int) -> None:
        if rank in self._hidden and (lines := self._tails[rank].split(b"\n")) != [b""]:
            source = Source(_prefix(rank))
            self._sinks[-1].lines.feed(source, b"\n".join(lines[-_TAIL_LINES - 1 :]), 0)
            self._sinks[-1].lines.end(source)

    def resize(self) -> None:
        for channel in self._channels.values():
            _fit_terminal(channel)

    def close_channels(self) -> None:
        for channel in list(self._channels.values()):
            self._drain(channel)
        for channel in list(self._channels.values()):
            self._close(channel)

    def say(self, message: str) -> None:
        if not self._sinks:
            return say(message)
        self._sinks[-1].lines.feed(Source(), os.fsencode(f"rankwise: {message}\n"), 0)

    @property
    def flushed(self) -> bool:
        return not any(sink.writer.backlog for sink in self._sinks)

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
                self._report_once(f"cannot write {path}: {error.strerror}")

        return LineMerger(write)

    def _add(self, rank: int, descriptor: int, sink: _Sink, shown: bool, has_input: bool) -> None:
        targets = [(self._logs[rank], Source())] if rank in self._logs else []
        if shown:
            targets.append((sink.lines, Source(_prefix(rank) * sink.prefixed, has_input)))
        channel = self._channels[descriptor] = _Channel(rank, descriptor, sink, targets)
        os.set_blocking(descriptor, False)
        sink.epoll.register(descriptor, select.EPOLLIN)
        _fit_terminal(channel)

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
        if channel.sink is self._sinks[-1]:
            self._tails[channel.rank] = (self._tails[channel.rank] + data)[-_TAIL_BYTES:]
        for lines, source in channel.targets:
            lines.feed(source, data, time.monotonic())
        return len(data)

    def _drain(self, channel: _Channel) -> None:
        left = _DRAIN_BYTES
        while left > 0 and (count := self._read(channel)):
            left -= count

    def _close(self, channel: _Channel) -> None:
        for lines, source in channel.targets:
            lines.end(source)
        channel.sink.epoll.unregister(channel.descriptor)
        os.close(self._channels.pop(channel.descriptor).descriptor)

    def _on_write_error(self, sink: _Sink, error: OSError) -> None:
        """If the reader has left, as `head` does, this closes the channels so the ranks notice."""
        if error.errno == errno.EPIPE:
            self.reader_left = True
            for channel in [each for each in self._channels.values() if each.sink is sink]:
                self._close(channel)
        elif not sink.terminal:
            self._report_once(f"cannot write the ranks' output: {error.strerror}")

    def _report_once(self, message: str) -> None:
        if message not in self.write_errors:
            self.write_errors.add(message)
            self.say(message)


def _prefix(rank: int) -> bytes:
    return b"[%d] " % rank


def _fit_terminal(channel: _Channel) -> None:
    """Makes a rank's terminal narrower than ours by the prefix, so that a bar does not wrap."""
    with contextlib.suppress(OSError):  # A pipe has no size.
        columns, rows = os.get_terminal_size(channel.sink.writer.descriptor)
        columns = max(columns - len(_prefix(channel.rank)) * channel.sink.prefixed, 0)
        fcntl.ioctl(channel.descriptor, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
