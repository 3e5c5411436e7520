"""Finds out when this node's replacements and late ranks have been admitted to the job."""

import re
import time

from rankwise._launch import discovery

POLL_SECONDS = 0.05
_POLLS_PER_SEARCH = 10  # To find a rank's descendants, all of the host's processes must be read.
_GAVE_UP = re.compile(r"RendezvousError|admitted this process|was not admitted")


class Newcomers:
    """A process holds its job's discovery descriptor from the moment that it is admitted."""

    def __init__(self) -> None:
        self.waiting: dict[int, int] = {}  # The pid of each rank.
        self._polls = 0
        self._due = 0.0

    def take_admitted(self) -> list[int]:
        if not self.waiting or (now := time.monotonic()) < self._due:
            return []
        self._polls, self._due = self._polls + 1, now + POLL_SECONDS / 2
        pids = self.waiting.values()
        if self._polls % _POLLS_PER_SEARCH:
            members = set(filter(discovery.addresses_in, pids))
        else:
            members = set(discovery.find_members(pids))
        admitted = [rank for rank, pid in self.waiting.items() if pid in members]
        for rank in admitted:
            del self.waiting[rank]
        return admitted


def gave_up(exception: str) -> bool:
    """Whether a newcomer's last exception says that the job ended, or did not admit it in time."""
    return bool(_GAVE_UP.search(exception))
