"""Starts new processes for a Session's lost workers, and has all workers form their groups anew."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping

from rankwise import _native
from rankwise._core.stores import TCPStore
from rankwise._errors import Error, PeerLostError, TimeoutError
from rankwise._launch.errors import name_ranks
from rankwise._rpc.pickling import dumps
from rankwise._session import protocol
from rankwise._session.registry import Registry
from rankwise._session.results import Calls, Results

_POLL_SECONDS = 0.01


class Replacer:
    """An attempt that fails leaves the workers as it found them, so another may follow."""

    def __init__(
        self,
        node: _native.Node,
        registry: Registry,
        results: Results,
        config: protocol.WorkerConfig,
        token: bytes,
    ) -> None:
        self._node, self._registry, self._results = node, registry, results
        self._config, self._token = config, token
        self._stores: list[TCPStore] = []
        self._lost_values: dict[int, protocol.LostValues] = {}
        self.start_own_node: Callable[[], object] | None = None
        """Starts node 0's `rankwise worker` again. It is None if that did not start the workers."""

    def gather(self, pings: Calls, timeout: float, require_open: Callable[[], object]) -> list[int]:
        """Returns the lost ids, once each has a new process and the others have answered `pings`.

        A worker that has died unnoticed does not answer, so it is waited for until it is lost too.
        """
        registry, deadline = self._registry, time.monotonic() + timeout
        restarted: set[int] = set()
        own_node_started = False
        while True:
            require_open()
            self._restart_dead(restarted)
            if 0 in registry.missing_nodes() and self.start_own_node and not own_node_started:
                own_node_started = True
                self.start_own_node()
            lost = registry.lost_workers()
            absent = lost.keys() - registry.arrived().keys()
            busy = {n for n, ping in enumerate(pings) if not ping.succeeded()} - lost.keys()
            if not absent and not busy:
                return sorted(lost)
            if time.monotonic() >= deadline:
                if not lost:
                    return []
                raise self._timeout_error(timeout, absent, busy)
            time.sleep(_POLL_SECONDS)

    def form(self, next_key: int) -> dict[int, protocol.LostValues]:
        """Has the workers form a new job. Refs with keys below `next_key` predate the new ones."""
        registry, size = self._registry, self._config.size
        lost_values = dict(self._lost_values)
        for worker, what in registry.lost_workers().items():
            lost_values[worker] = [*lost_values.get(worker, []), (next_key, what)]
        links: Mapping[int, _native.Link] = registry.links | registry.arrived()
        # A store that has been told of a failure refuses all later groups, so each attempt has one.
        store = TCPStore(self._config.host, 0, is_server=True, token=self._token)
        self._stores.append(store)
        orders = [(links[n], dumps((store.port, lost_values.get(n, [])))) for n in range(size)]
        try:
            calls = self._node.call(orders, protocol.FORM, math.inf)
            self._require_none_dead()  # A later loss abandons the calls.
            for call in calls:
                call.wait(None)
            self._require_none_dead()
            self._results.of_all(calls)
        except BaseException as error:
            # Otherwise the workers would wait at the store for one that will never come.
            with contextlib.suppress(Error):
                store._store.report_exit(size, [], os.fsencode(f"replacing has failed: {error}"))
            raise
        return lost_values

    def commit(self, lost_values: dict[int, protocol.LostValues]) -> None:
        self._registry.admit_replacements()
        self._lost_values = lost_values
        while len(self._stores) > 1:
            self._stores.pop(0).close(0)

    def close(self) -> None:
        while self._stores:
            self._stores.pop().close(0)

    def _restart_dead(self, restarted: set[int]) -> None:
        for worker, what in self._registry.dead().items():
            if self.start_own_node is None:
                raise Error(
                    f"{what}. It cannot be replaced, because this Session did not start its "
                    "workers. Those of Session.processes and Session.listen can be",
                    [worker],
                )
            if not self._registry.node_is_present(worker):
                restarted.discard(worker)  # The node that takes that one's place will start it.
            elif worker in restarted:
                raise PeerLostError(f"a replacement was lost as it started: {what}", [worker])
            else:
                restarted.add(worker)
                self._registry.restart(worker)

    def _require_none_dead(self) -> None:
        for worker, what in self._registry.dead().items():
            raise PeerLostError(f"while workers were being replaced, {what}", [worker])

    def _timeout_error(self, timeout: float, absent: set[int], busy: set[int]) -> TimeoutError:
        if nodes := self._registry.missing_nodes():
            cause = (
                f"no `rankwise worker` has come in place of {name_ranks(nodes, 'node')}."
                f"{self._node.refusals()}"
            )
        elif absent:
            cause = f"no new process has connected for {name_ranks(absent, 'worker')}"
        else:
            cause = f"an earlier task is still running on {name_ranks(busy, 'worker')}"
        problem = f"the lost workers were not replaced within {timeout:g} s: {cause}"
        return TimeoutError(problem, sorted(absent or busy))
