"""Exceptions as replies. The first part is a report for people, and for callers in C++."""

import contextlib
import pickle
import traceback
from collections.abc import Sequence
from typing import Any

from rankwise._rpc.pickling import Parts, Shared, dumps, loads

_LONGEST_REPORT = 1 << 16
_LARGEST_COPY = 1 << 17
_REPORT_START = "\n\nOn worker "


class RemoteError(RuntimeError):
    """What a worker raised, where that cannot be raised here with its own type."""

    __module__ = "rankwise.rpc"


class RemoteTraceback(Exception):
    """The cause of an exception whose text cannot be added to."""


def pack(error: BaseException, who: str, shared: Shared | None = None) -> Parts:
    """Turns an exception into a reply. It never raises, and the reply fits the size limit."""
    frames = error.__traceback__ and error.__traceback__.tb_next  # Skip the library's own frame.
    lines = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(lines) > _LONGEST_REPORT:
        lines = f"{lines[: _LONGEST_REPORT // 2]}\n...\n{lines[-_LONGEST_REPORT // 2 :]}"
    report = f"On {who}:\n{lines}".encode(errors="backslashreplace")

    text, copies = "", []
    with contextlib.suppress(Exception):
        text = str(error)[:_LONGEST_REPORT]
    if isinstance(error, Exception):  # A remote SystemExit must not end the caller.
        # Many classes cannot be made again from their args, and some hold what cannot be pickled.
        kind = type(error)
        forms: list[Any] = [error, _WithoutInit(kind, error.args, vars(error))]
        if (
            _REPORT_START in text
        ):  # It came from another worker, whose report is part of the new one.
            text = text.partition(_REPORT_START)[0]
            forms = [_WithoutInit(kind, (text,), vars(error))]
        for form in (*forms, _WithoutInit(kind, (text,), {})):
            with contextlib.suppress(Exception):
                parts = dumps(form, shared)
                if sum(map(len, parts)) <= _LARGEST_COPY:
                    copies.append([bytes(part) for part in parts])
    return [report, pickle.dumps((text, copies))]


def unpack(parts: Sequence[bytes | memoryview]) -> Exception:
    report = str(parts[0], errors="backslashreplace")
    text, copies = pickle.loads(parts[1]) if len(parts) > 1 else ("", [])
    error = _best_of(copies, text)
    if error is None:
        return RemoteError(report)
    with contextlib.suppress(Exception):
        if error.args in ((), (text,)) and str(error) == text:
            error.args = (f"{text}\n\n{report}",)
            if report in str(error):
                return error
            error.args = (text,)
    error.__cause__ = RemoteTraceback(report)
    return error


def _best_of(copies: list[list[bytes]], text: str) -> Exception | None:
    usable: list[Exception] = []
    for copy in copies:
        with contextlib.suppress(Exception):
            error: Exception = loads([memoryview(bytearray(part)) for part in copy])
            if str(error) == text:
                return error
            usable.append(error)
    return usable[0] if usable else None


class _WithoutInit:
    """Pickles as an exception that is made without its __init__."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> Any:
        return _make_without_init, self._parts


def _make_without_init(
    kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]
) -> Exception:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(state)
    return error
