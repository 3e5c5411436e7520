"""One call of an elastic function: it enters the function again after each change of members."""

import collections
import dataclasses
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rankwise import _native
from rankwise._core import losses
from rankwise._core.group import handle_of
from rankwise._elastic import termination
from rankwise._elastic.commits import NOTHING, Commits
from rankwise._elastic.members import current_members
from rankwise._elastic.snapshot import Snapshot
from rankwise._errors import Error, MismatchError

_log = logging.getLogger("rankwise")

# What a rank tells the others at a commit. The dtype is rare, so that no call of the program's is
# likely to be taken for a commit.
_COMMITS, _LEAVES, _RETURNED = (np.array(value, np.uint16) for value in range(3))

_FUTILE_RECOVERIES, _FUTILE_COMMITS = 3, 100
"""The loop gives up after that many recoveries that lost no rank, within that many commits."""


class MembersChanged(BaseException):
    """Unwinds the function from commit(). Like SystemExit, it passes through `except Exception`."""


@dataclasses.dataclass
class _History:
    """What the process remembers from one elastic call to the next."""

    calls: int = 0
    """How many have returned."""
    global_rank: int | None = None
    """Its number when it last had the job's state. A process that joins afresh gets a new one."""


_history = _History()


class _Report(NamedTuple):
    function: str
    calls: int
    latest: int


class Loop:
    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self._name, self._values = name, values
        self._members = members = current_members()
        members.check(Snapshot.of(values).objects)
        self._history = _history if members.is_whole_process else _History()
        self._termination = termination.Termination(members.is_whole_process)
        has_had_state = self._history.global_rank == self._global_rank()
        self._admitting = handle_of(members.group).joined and not has_had_state
        """Whether the group has newcomers that have not received the state yet."""
        self._commits = Commits(values, is_newcomer=self._admitting)
        self._outer_error = sys.exc_info()[1]
        self._futile: collections.deque[int] = collections.deque(maxlen=_FUTILE_RECOVERIES)
        self._pending: Exception | str | _native.Handle | None = None
        """The change to make: a loss, the reason for a planned shrink, or a grown group."""

    def run(self, function: Callable[[], Any]) -> Any:
        with self._termination:
            result = self._until_returned(function)
        self._history.calls += 1
        if self._termination.requested:
            self._leave()
        return result

    def _until_returned(self, function: Callable[[], Any]) -> Any:
        result = None
        while True:
            gone = self._change_members()
            try:
                if not self._synchronise(gone):
                    return result
                result = function()
                self._finish()
                return result
            except MembersChanged:
                pass
            except Exception as error:
                # Whatever a newcomer does wrong, the members go on without it.
                if not (self._is_loss(error) or (self._admitting and self._has_failed(error))):
                    raise
                if isinstance(self._pending, _native.Handle):  # The function caught the exception.
                    continue
                traceback.clear_frames(error.__traceback__)
                self._pending = error

    def commit(self) -> None:
        if self._pending is not None:  # The function has caught the exception, and gone on.
            raise MembersChanged
        snapshot = Snapshot.of(self._values)
        leaves = self._termination.requested
        try:
            leaving = self._commit(snapshot, leaves)
            if not leaving:
                self._pending = self._members.grow()
            elif not leaves:
                self._pending = "a rank has left on SIGTERM"
        except Error as error:
            if not self._is_loss(error):
                raise
            self._pending = error
        if leaves:
            self._leave()
        if self._pending is not None:
            raise MembersChanged

    def _commit(self, snapshot: Snapshot, leaves: bool) -> bool:
        """Returns whether any rank leaves."""
        # The function may have caught the error of a call, and then its values are not to be kept.
        if (failure := losses.failure_of(handle_of(self._members.group))) is not None:
            raise failure
        try:
            words = self._exchange(_LEAVES if leaves else _COMMITS)
        except Error as error:
            if self._is_loss(error):
                self._commits.add_uncertain(snapshot)
            raise
        try:
            self._commits.replace(snapshot)
        except BaseException:
            self._members.leave()  # Neither the old commit nor the new one is whole here.
            raise
        return bool(words.any())

    def _exchange(self, word: Any) -> Any:
        group = self._members.group
        words = group.all_gather(word)
        returned = words == _RETURNED
        if 0 < np.count_nonzero(returned) < group.size:
            ranks = np.array(group.global_ranks)[returned].tolist()
            raise MismatchError(
                f"{self._name}() has returned on ranks {ranks}, while the others call commit(). "
                "Every rank must commit as often as the others",
                ranks,
            )
        return words

    def _finish(self) -> None:
        """Until all ranks have returned, a loss sends them back to the last commit."""
        if self._pending is not None:
            raise MembersChanged
        self._exchange(_RETURNED)
        try:
            # With this, a rank that ends right after the loop disturbs nobody's exchange.
            self._members.group.barrier()
        except Error as error:
            if not self._is_loss(error):
                raise

    def _leave(self) -> NoReturn:
        self._members.interrupt("it leaves on SIGTERM")
        self._members.leave()
        raise SystemExit(termination.EXIT_CODE)

    def _change_members(self) -> list[int]:
        """Makes the pending change, and returns the ranks that are gone. An error ends the loop."""
        cause, self._pending = self._pending, None
        if isinstance(cause, _native.Handle):
            self._admitting = True
            self._members.adopt(cause)
        if not isinstance(cause, Exception | str):
            return []
        before = self._members.group.global_ranks
        self._members.interrupt(str(cause).partition("\n")[0])
        self._members.shrink()
        gone = sorted(set(before) - set(self._members.group.global_ranks))
        if gone:
            self._futile.clear()
        elif isinstance(cause, Exception):
            self._futile.append(self._commits.latest)
            if len(self._futile) == _FUTILE_RECOVERIES and self._is_stuck():
                raise Error(
                    f"{self._name}() keeps failing although no rank is lost. It may be using a "
                    "group from before the members changed; make such groups inside the function. "
                    f"The last error was: {cause}"
                ) from cause
        return gone

    def _is_stuck(self) -> bool:
        return self._futile[-1] - self._futile[0] < _FUTILE_COMMITS

    def _synchronise(self, gone: list[int]) -> bool:
        """Collective. Brings all ranks to one commit. Returns False if this call is over."""
        group, mine = (
            self._members.group,
            _Report(self._name, self._history.calls, self._commits.latest),
        )
        while True:
            reports: list[_Report] = group.all_gather_object(mine)
            calls = {each.calls for each in reports if each.latest != NOTHING}
            if len(calls) <= 1:
                break
            # A loss at the very end of a call has let some ranks go on to the next one.
            if mine.latest != NOTHING and mine.calls < max(calls):
                return False
        self._require_same_call(mine, reports)
        self._commits.agree(group, [each.latest for each in reports])
        self._history.global_rank = self._global_rank()
        self._members.enter(self._commits.objects)
        # Nobody may make a new commit while another rank still holds an old one of that number.
        group.barrier()
        self._admitting = False
        if gone and group.rank == 0:
            _log.warning(
                "rankwise: the job goes on from commit %d without rank%s %s; its size is %d",
                *(self._commits.latest, "s" * (len(gone) > 1), ", ".join(map(str, gone))),
                group.size,
            )
        return True

    def _require_same_call(self, mine: _Report, reports: list[_Report]) -> None:
        job = max(reports, key=lambda each: each.latest)
        if job.latest != NOTHING and (mine.function, mine.calls) != (job.function, job.calls):
            raise Error(
                f"this process is in its elastic call #{mine.calls + 1}, of {mine.function}(), but "
                f"the job is in call #{job.calls + 1}, of {job.function}(). A newcomer can enter "
                "only a program's first elastic call, so keep all phases in one function"
            )

    def _global_rank(self) -> int:
        group = self._members.group
        return group.global_ranks[group.rank]

    def _is_loss(self, error: Exception) -> bool:
        return losses.is_loss(error, handle_of(self._members.group), self._outer_error)

    def _has_failed(self, error: Exception) -> bool:
        return isinstance(error, Error) and handle_of(self._members.group).failed()
