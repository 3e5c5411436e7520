"""Why ranks failed, and which of them set off the others."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankwise._cli.common import name_ranks

# How a Python and a C++ program end when they do not catch an error.
_UNCAUGHT_CODES = (1, 128 + signal.SIGABRT)
_ERROR_LINE = re.compile(
    r"Traceback \(most recent call last\):\n(?: .*\n)+(.+)|^  what\(\):  (.+)", re.MULTILINE
)
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ", re.MULTILINE)
# Our errors, and those of torch.distributed's Gloo.
_LOST_A_PEER = re.compile(r"PeerLostError|AbortedError|gloo.*Connection (closed|reset) by peer")
_LONGEST_QUOTE = 300
_LAST_LINES = 3


class Failure(NamedTuple):
    """Of one rank, or of all those of a node that is gone."""

    ranks: list[int]
    what: str
    code: int
    """As a shell reports it."""
    quote: str = ""
    """The error that it did not catch."""
    follows: bool = False
    """Whether it has said that another rank failed first."""


def ending(status: int) -> str:
    """`status` is the exit code, or minus the signal."""
    if status >= 0:
        return f"exited with code {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def of_rank(rank: int, who: str, status: int, last_words: bytes) -> Failure:
    code, how = status if status > 0 else 128 - status, ending(status)
    text = _TORCH_PREFIX.sub("", last_words.decode(errors="replace"))
    errors = ["".join(each) for each in _ERROR_LINE.findall(text) if code in _UNCAUGHT_CODES]
    quote = errors[-1][:_LONGEST_QUOTE] if errors else ""
    # Its error may wrap an earlier one, or it may have caught and printed it.
    reasons = errors or text.splitlines()[-_LAST_LINES:] * (status > 0)
    follows = any(map(_LOST_A_PEER.search, reasons))
    return Failure([rank], f"rank {rank} ({who}) {how}", code, quote, follows)


def first_cause(failures: Sequence[Failure]) -> Failure:
    """Picks it from failures in the order of their exits.

    A failing rank leaves its group before its process ends, so the ranks that fail for lack of it
    can overtake it. Their words give them away, or else their codes.
    """
    suspects = [each for each in failures if not each.follows] or failures
    if suspects[0].quote:
        return suspects[0]
    return next((each for each in suspects if each.code not in _UNCAUGHT_CODES), suspects[0])


def summary(heading: str, failures: Sequence[Failure]) -> list[str]:
    cause = first_cause(failures)
    lines = [f"{heading}: {cause.what}"]
    if cause.quote:
        lines.append(f"  {cause.quote}")
    if others := {rank for each in failures for rank in each.ranks} - set(cause.ranks):
        lines.append(f"  {name_ranks(list(others))} also failed")
    return lines
