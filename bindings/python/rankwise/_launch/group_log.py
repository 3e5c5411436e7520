"""The launchers' event log under --nnodes MIN:MAX, which outlasts any node.

The launchers are a rankwise job of their own, and gather their new events a few times a second.
Who belongs to it, who coordinates it and which side of a partition goes on is thus all decided by
grow() and shrink().
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import rankwise
from rankwise._launch.events import LINGER_SECONDS, CutOff, Event, EventLog, NodeLost

GROUP_ID = "launchers"  # The ids of the groups that follow it begin with this too.
_ROUND_SECONDS = 0.1
_NOBODY = -1  # The sender of a NodeLost, which every launcher adds for itself.


class GroupEventLog(EventLog):
    """A round that fails may have completed on some launchers. Their histories are then longer,
    and the others catch up from them in the next round, just as a newcomer does.
    """

    def __init__(self, group: rankwise.Group, first_events: Sequence[Event] = ()) -> None:
        super().__init__()
        self._first_group = self._group = group
        self.key = group.global_ranks[group.rank]
        self.last_round = time.monotonic()
        self._history: list[tuple[int, Event]] = []  # Each event comes with its sender's key.
        self._senders: set[int] = set()
        self._posted: list[Event] = []
        self._delivered = 0  # That many of the posted events are in the history.
        self._has_news = threading.Event()
        self._closing = False
        self._thread: threading.Thread | None = None
        self._append((_NOBODY, event) for event in first_events)

    def catch_up(self) -> None:
        """Fills `unread` with the job's past. It must come before follow()."""
        while not self._step():
            pass

    def post(self, event: Event) -> None:
        self._posted.append(event)
        self._has_news.set()

    def follow(self, wake: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=[wake], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits briefly until the others have all the events that this launcher has."""
        self._closing = True
        self._has_news.set()
        if self._thread is not None:
            self._thread.join(LINGER_SECONDS)
        # A launcher that coordinates healthy groups would wait for the others to close them.
        for group in (self._group, self._first_group):
            with contextlib.suppress(rankwise.Error):
                group.abort("a launcher has left")
        self._first_group.close()
        self._group.close()
        if self._thread is not None:
            self._thread.join(LINGER_SECONDS)

    def _run(self, wake: Callable[[], None]) -> None:
        try:
            self._exchange(wake)
        except rankwise.Error as error:
            # That error's text is about ranks, which here would mean launchers.
            is_loss = isinstance(error, rankwise.PeerLostError)
            reason = "its launcher is not with the majority of the others" if is_loss else error
            self.unread.append(CutOff(self.key, str(reason)))
            while not self._closing:  # From here on, this is the log of one node.
                self._has_news.clear()
                self._append((self.key, event) for event in self._posted[self._delivered :])
                wake()
                self._has_news.wait(_ROUND_SECONDS)

    def _exchange(self, wake: Callable[[], None]) -> None:
        while True:
            self._has_news.clear()
            # Once one more round has completed here, the round before has completed everywhere.
            is_last = self._closing and self._delivered == len(self._posted)
            if is_last:
                with contextlib.suppress(rankwise.Error):
                    self._round()
                return
            is_settled = self._step()
            if self.unread:
                wake()
            if is_settled and not self._closing:
                self._has_news.wait(_ROUND_SECONDS)

    def _step(self) -> bool:
        """Returns whether a whole round went by, with the same launchers before and after it."""
        group = self._group
        try:
            is_whole = self._round()
            self._group = group.grow()
        except rankwise.Error:
            self._group = group.shrink()
            return False
        return is_whole and self._group is group

    def _round(self) -> bool:
        """Returns False if it was spent on catching up."""
        group, history = self._group, self._history
        entries = group.all_gather_object((len(history), self._posted[self._delivered :]))
        self.last_round = time.monotonic()
        lengths = [length for length, _ in entries]
        if (shortest := min(lengths)) < (longest := max(lengths)):
            tail = group.broadcast_object(history[shortest:], lengths.index(longest))
            self._append(tail[len(history) - shortest :])
            return False
        keys = group.global_ranks
        for key, (_, posted) in zip(keys, entries, strict=True):
            self._append((key, event) for event in posted)
        self._append([(_NOBODY, NodeLost(key)) for key in sorted(self._senders.difference(keys))])
        return True

    def _append(self, entries: Iterable[tuple[int, Event]]) -> None:
        for sender, event in entries:
            self._history.append((sender, event))
            self._delivered += sender == self.key
            if isinstance(event, NodeLost):
                self._senders.discard(event.node)
            elif sender != _NOBODY:
                self._senders.add(sender)
            self.unread.append(event)
