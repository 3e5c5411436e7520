"""Works out why a rank failed, and which of several failures caused the others."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankwise._launch.processes import Exit

# Python and C++ programs end with these codes when they do not catch an exception.
_UNCAUGHT_CODES = (1, 128 + signal.SIGABRT)
# A timeout's first sentence ends on the next line, with the late rank.
_ERROR_LINE = re.compile(
    r"(?:Traceback \(most recent call last\):\n(?: .*\n)+|^  what\(\):  )(.+ for\n  .+|.+)",
    re.MULTILINE,
)
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ", re.MULTILINE)
# This matches our own errors, and those of torch.distributed's Gloo.
_LOST_A_PEER = re.compile(r"PeerLostError|AbortedError|gloo.*Connection (closed|reset) by peer")
_LONGEST_EXCEPTION = 300
_LAST_LINES = 3


class Failure(NamedTuple):
    """One rank has failed, or a node has gone with all its ranks."""

    ranks: list[int]
    what: str
    code: int  # The exit code as a shell reports it.
    exception: str = ""  # The exception that the rank did not catch.
    blames_peer: bool = False  # Whether the rank said that another one failed first.


def of_rank(ended: Exit, what: str, stderr: bytes) -> Failure:
    code = ended.status if ended.status > 0 else 128 - ended.status
    text = _TORCH_PREFIX.sub("", stderr.decode(errors="replace"))
    errors = _ERROR_LINE.findall(text) if code in _UNCAUGHT_CODES else []
    exception = re.sub(r"\s{2,}", " ", errors[-1])[:_LONGEST_EXCEPTION] if errors else ""
    # The last exception may wrap an earlier one, or the rank may have caught and printed it.
    reasons = errors or text.splitlines()[-_LAST_LINES:] * (ended.status > 0)
    return Failure([ended.rank], what, code, exception, any(map(_LOST_A_PEER.search, reasons)))


def first_cause(failures: Sequence[Failure]) -> Failure:
    """Picks the root cause from failures that are in the order of their exits.

    A failing rank leaves its group before its process ends, so the ranks that fail for lack of it
    can exit sooner. They are recognised by their error messages, or else by their exit codes.
    """
    if not failures:
        return Failure([], "no rank has finished", 1)
    suspects = [each for each in failures if not each.blames_peer] or failures
    if suspects[0].exception:
        return suspects[0]
    return next((each for each in suspects if each.code not in _UNCAUGHT_CODES), suspects[0])
