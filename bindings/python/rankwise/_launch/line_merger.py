"""Merges the bytes of several writers into whole lines."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rankwise._launch.progress_bars import flatten, visible

LONGEST_LINE = 1 << 20

# How long an unfinished line is held back.
_TERMINAL_SECONDS = 0.05
_PROMPT_SECONDS = 1.0
_BAR_SECONDS = 10.0
_DETOUR_SECONDS = 0.25

_ERASE = b"\r\x1b[K"


@dataclass(eq=False)
class Writer:
    prefix: bytes = b""
    prompts: bool = False
    """Whether it reads the input, so that an unfinished line may be a question."""
    unfinished: bytes = b""
    doubtful: bytes = b""
    """What follows that, and may be a nested bar on its way."""

    @property
    def draws_bar(self) -> bool:
        return b"\r" in self.unfinished


class Lines:
    """On a terminal, one unfinished line is live at the bottom. Elsewhere, a progress bar leaves a
    line now and then. With `exact`, no byte is added or dropped.
    """

    def __init__(
        self, write: Callable[[bytes], object], *, terminal: bool = False, exact: bool = False
    ) -> None:
        self._write = write
        self._terminal = terminal
        self._exact = exact
        self._due: dict[Writer, float] = {}
        self._doubts: dict[Writer, float] = {}
        # The unfinished line with which the output ends.
        self._holder: Writer | None = None
        self._held = b""

    @property
    def next_due(self) -> float:
        """When tick() has something to do."""
        return min([*self._due.values(), *self._doubts.values()], default=math.inf)

    def feed(self, writer: Writer, data: bytes, now: float) -> None:
        text = writer.unfinished + writer.doubtful + data
        if not self._exact:
            doubted = writer.doubtful
            text, writer.doubtful = flatten(text)
            if not doubted or text != writer.unfinished:
                self._doubts.pop(writer, None)
            if writer.doubtful:
                self._doubts.setdefault(writer, now + _DETOUR_SECONDS)
        self._take(writer, text, now)

    def _resolve(self, writer: Writer, now: float) -> None:
        self._doubts.pop(writer, None)
        doubtful, writer.doubtful = writer.doubtful, b""
        if doubtful:
            self._take(writer, writer.unfinished + doubtful, now)

    def _take(self, writer: Writer, text: bytes, now: float) -> None:
        whole, newline, rest = text.rpartition(b"\n")
        if newline:
            self._finish(writer, whole, newline)
        writer.unfinished = rest
        if writer.draws_bar and not self._exact:
            writer.unfinished = b"\r" + visible(rest) + b"\r" * rest.endswith(b"\r")
        if len(writer.unfinished) > LONGEST_LINE:
            self.end(writer)
        elif rest and (delay := self._delay(writer)) is not None:
            self._due.setdefault(writer, now + delay)

    def tick(self, now: float) -> None:
        """Shows the unfinished lines that have waited long enough."""
        for writer in [writer for writer, due in self._doubts.items() if due <= now]:
            self._resolve(writer, now)
        for writer in [writer for writer, due in self._due.items() if due <= now]:
            del self._due[writer]
            text = writer.prefix + visible(writer.unfinished)
            if self._exact:
                self.end(writer)
            elif writer.draws_bar and not self._terminal:
                self._put(writer, text + b"\n")
            elif self._may_hold(writer):
                self._put(writer, text)
                self._holder, self._held = writer, text

    def end(self, writer: Writer) -> None:
        """Writes what is left."""
        self._resolve(writer, 0)
        if writer.unfinished:
            self._finish(writer, writer.unfinished, b"")
            writer.unfinished = b""

    def _delay(self, writer: Writer) -> float | None:
        if self._terminal:
            return 0 if writer is self._holder else _TERMINAL_SECONDS
        if writer.draws_bar:
            return _BAR_SECONDS
        return _PROMPT_SECONDS if writer.prompts else None

    def _may_hold(self, writer: Writer) -> bool:
        """Bars that took turns would flicker, so the first stays, unless there is a question."""
        holder = self._holder
        if holder is None or holder is writer or not visible(holder.unfinished).strip():
            return True
        return writer.prompts and not writer.draws_bar

    def _finish(self, writer: Writer, lines: bytes, ending: bytes) -> None:
        self._due.pop(writer, None)
        if self._exact:
            self._write(lines + ending)
            return
        if b"\r" in lines:
            lines = b"\n".join(map(visible, lines.split(b"\n")))
        holder, held = self._holder, self._held
        self._put(writer, writer.prefix + lines.replace(b"\n", b"\n" + writer.prefix) + b"\n")
        if self._terminal and holder is not None and holder is not writer and holder.draws_bar:
            self._write(held)
            self._holder = holder

    def _put(self, writer: Writer, text: bytes) -> None:
        holder, self._holder = self._holder, None
        if holder is writer and text.startswith(self._held):
            text = text[len(self._held) :]
        elif holder is not None:
            redrawn = self._terminal and (holder is writer or holder.draws_bar)
            text = (_ERASE if redrawn else b"\n") + text
        self._write(text)
