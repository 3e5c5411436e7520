"""Merges the bytes of several sources into whole lines."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rankwise._launch.progress_bars import flatten, visible

LONGEST_LINE = 1 << 20

# An unfinished line is held back for one of these times.
_TERMINAL_SECONDS = 0.05
_PROMPT_SECONDS = 1.0
_BAR_SECONDS = 10.0
_NESTED_BAR_SECONDS = 0.25

_ERASE = b"\r\x1b[K"


@dataclass(eq=False)
class Source:
    prefix: bytes = b""
    prompts: bool = False  # The source reads the input, so an unfinished line may be a question.
    unfinished: bytes = b""
    undecided: bytes = b""  # These bytes follow `unfinished`, and may belong to a nested bar.

    @property
    def draws_bar(self) -> bool:
        return b"\r" in self.unfinished


class LineMerger:
    """On a terminal, one unfinished line stays visible at the bottom. In a file, a progress bar
    is written as a line at intervals. With `exact`, no byte is added or dropped.
    """

    def __init__(
        self, write: Callable[[bytes], object], *, terminal: bool = False, exact: bool = False
    ) -> None:
        self._write = write
        self._terminal = terminal
        self._exact = exact
        self._due: dict[Source, float] = {}
        self._decide_at: dict[Source, float] = {}
        # If the output ends with an unfinished line, these are its source and its text.
        self._live_source: Source | None = None
        self._live_text = b""

    @property
    def next_due(self) -> float:
        return min([*self._due.values(), *self._decide_at.values()], default=math.inf)

    def feed(self, source: Source, data: bytes, now: float) -> None:
        text = source.unfinished + source.undecided + data
        if not self._exact:
            was_undecided = source.undecided
            text, source.undecided = flatten(text)
            if not was_undecided or text != source.unfinished:
                self._decide_at.pop(source, None)
            if source.undecided:
                self._decide_at.setdefault(source, now + _NESTED_BAR_SECONDS)
        self._take(source, text, now)

    def _resolve(self, source: Source, now: float) -> None:
        self._decide_at.pop(source, None)
        undecided, source.undecided = source.undecided, b""
        if undecided:
            self._take(source, source.unfinished + undecided, now)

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
        for source in [source for source, due in self._decide_at.items() if due <= now]:
            self._resolve(source, now)
        for source in [source for source, due in self._due.items() if due <= now]:
            del self._due[source]
            text = source.prefix + visible(source.unfinished)
            if self._exact:
                self.end(source)
            elif source.draws_bar and not self._terminal:
                self._put(source, text + b"\n")
            elif self._may_go_live(source):
                self._put(source, text)
                self._live_source, self._live_text = source, text

    def end(self, source: Source) -> None:
        self._resolve(source, 0)
        if source.unfinished:
            self._finish(source, source.unfinished, b"")
            source.unfinished = b""

    def _delay(self, source: Source) -> float | None:
        if self._terminal:
            return 0 if source is self._live_source else _TERMINAL_SECONDS
        if source.draws_bar:
            return _BAR_SECONDS
        return _PROMPT_SECONDS if source.prompts else None

    def _may_go_live(self, source: Source) -> bool:
        """Bars that took turns would flicker, so only a prompt replaces the visible one."""
        live = self._live_source
        if live is None or live is source or not visible(live.unfinished).strip():
            return True
        return source.prompts and not source.draws_bar

    def _finish(self, source: Source, lines: bytes, ending: bytes) -> None:
        self._due.pop(source, None)
        if self._exact:
            self._write(lines + ending)
            return
        if b"\r" in lines:
            lines = b"\n".join(map(visible, lines.split(b"\n")))
        live, live_text = self._live_source, self._live_text
        self._put(source, source.prefix + lines.replace(b"\n", b"\n" + source.prefix) + b"\n")
        if self._terminal and live is not None and live is not source and live.draws_bar:
            self._write(live_text)
            self._live_source = live

    def _put(self, source: Source, text: bytes) -> None:
        live, self._live_source = self._live_source, None
        if live is source and text.startswith(self._live_text):
            text = text[len(self._live_text) :]
        elif live is not None:
            redrawn = self._terminal and (live is source or live.draws_bar)
            text = (_ERASE if redrawn else b"\n") + text
        self._write(text)
