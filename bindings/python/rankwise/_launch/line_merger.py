"""Merges the bytes of several sources into whole lines."""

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
class Source:
    prefix: bytes = b""
    prompts: bool = False
    """Whether it reads the input, so that an unfinished line may be a question."""
    unfinished: bytes = b""
    doubtful: bytes = b""
    """What follows that, and may be a nested bar on its way."""

    @property
    def draws_bar(self) -> bool:
        return b"\r" in self.unfinished


class LineMerger:
    """On a terminal, one unfinished line is live at the bottom. Elsewhere, a progress bar leaves a
    line now and then. With `exact`, no byte is added or dropped.
    """

    def __init__(
        self, write: Callable[[bytes], object], *, terminal: bool = False, exact: bool = False
    ) -> None:
        self._write = write
        self._terminal = terminal
        self._exact = exact
        self._due: dict[Source, float] = {}
        self._doubts: dict[Source, float] = {}
        # The unfinished line with which the output ends.
        self._holder: Source | None = None
        self._held = b""

    @property
    def next_due(self) -> float:
        """When tick() has something to do."""
        return min([*self._due.values(), *self._doubts.values()], default=math.inf)

    def feed(self, source: Source, data: bytes, now: float) -> None:
        text = source.unfinished + source.doubtful + data
        if not self._exact:
            doubted = source.doubtful
            text, source.doubtful = flatten(text)
            if not doubted or text != source.unfinished:
                self._doubts.pop(source, None)
            if source.doubtful:
                self._doubts.setdefault(source, now + _DETOUR_SECONDS)
        self._take(source, text, now)

    def _resolve(self, source: Source, now: float) -> None:
        self._doubts.pop(source, None)
        doubtful, source.doubtful = source.doubtful, b""
        if doubtful:
            self._take(source, source.unfinished + doubtful, now)

    def _take(self, source: Source, text: bytes, now: float) -> None:
        whole, newline, rest = text.rpartition(b"\n")
        if newline:
            self._finish(source, whole, newline)
        source.unfinished = rest
        if source.draws_bar and not self._exact:
            source.unfinished = b"\r" + visible(rest) + b"\r" * rest.endswith(b"\r")
        if len(source.unfinished) > LONGEST_LINE:
            self.end(source)
        elif rest and (delay := self._delay(source)) is not None:
            self._due.setdefault(source, now + delay)

    def tick(self, now: float) -> None:
        """Shows the unfinished lines that have waited long enough."""
        for source in [source for source, due in self._doubts.items() if due <= now]:
            self._resolve(source, now)
        for source in [source for source, due in self._due.items() if due <= now]:
            del self._due[source]
            text = source.prefix + visible(source.unfinished)
            if self._exact:
                self.end(source)
            elif source.draws_bar and not self._terminal:
                self._put(source, text + b"\n")
            elif self._may_hold(source):
                self._put(source, text)
                self._holder, self._held = source, text

    def end(self, source: Source) -> None:
        """Writes what is left."""
        self._resolve(source, 0)
        if source.unfinished:
            self._finish(source, source.unfinished, b"")
            source.unfinished = b""

    def _delay(self, source: Source) -> float | None:
        if self._terminal:
            return 0 if source is self._holder else _TERMINAL_SECONDS
        if source.draws_bar:
            return _BAR_SECONDS
        return _PROMPT_SECONDS if source.prompts else None

    def _may_hold(self, source: Source) -> bool:
        """Bars that took turns would flicker, so the first stays, unless there is a question."""
        holder = self._holder
        if holder is None or holder is source or not visible(holder.unfinished).strip():
            return True
        return source.prompts and not source.draws_bar

    def _finish(self, source: Source, lines: bytes, ending: bytes) -> None:
        self._due.pop(source, None)
        if self._exact:
            self._write(lines + ending)
            return
        if b"\r" in lines:
            lines = b"\n".join(map(visible, lines.split(b"\n")))
        holder, held = self._holder, self._held
        self._put(source, source.prefix + lines.replace(b"\n", b"\n" + source.prefix) + b"\n")
        if self._terminal and holder is not None and holder is not source and holder.draws_bar:
            self._write(held)
            self._holder = holder

    def _put(self, source: Source, text: bytes) -> None:
        holder, self._holder = self._holder, None
        if holder is source and text.startswith(self._held):
            text = text[len(self._held) :]
        elif holder is not None:
            redrawn = self._terminal and (holder is source or holder.draws_bar)
            text = (_ERASE if redrawn else b"\n") + text
        self._write(text)
