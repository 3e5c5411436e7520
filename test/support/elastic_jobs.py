"""For tests of jobs that lose ranks and take in newcomers."""

import time

from command_line import PATIENCE
from processes import context


class Newcomer:
    """Holds a newcomer back until a member calls for it."""

    def __init__(self):
        self._called = context.Semaphore(0)  # Unlike an Event, it survives a caller's death.

    def call(self):
        self._called.release()

    def wait(self):
        assert self._called.acquire(timeout=PATIENCE)

    def admit(self, state):
        """Commits until it has come. It never returns, since the function is then entered again."""
        self.call()
        for _ in range(100 * PATIENCE):
            state.commit()
            time.sleep(0.005)
        raise AssertionError("the newcomer has not come")
