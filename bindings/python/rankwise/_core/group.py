"""How a group begins, is split and ends."""

import atexit
import contextlib
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from rankwise import _native
from rankwise._core.arguments import (
    Time,
    integer,
    listed,
    optional_integer,
    optional_seconds,
    optional_text,
    seconds,
    shape_of,
    text,
)
from rankwise._core.calls import refusing
from rankwise._core.collectives import Collectives
from rankwise._core.history import CallRecord, record_of
from rankwise._core.messages import Messages
from rankwise._core.methods import F, collective, native_method, standing_for
from rankwise._core.stores import Store, native_store

_handles: "weakref.WeakSet[_native.Handle]" = weakref.WeakSet()

BY_KEY: "weakref.WeakValueDictionary[str, Group]" = weakref.WeakValueDictionary()
"""A compiled graph can hold no objects, so it names its groups by these keys."""
_numbers = itertools.count()


class Scope:
    """The groups of this process, or of one Session worker. A group passes its scope on to those
    that are made from it.
    """

    def __init__(self, groups: Iterable["Group"] = ()) -> None:
        self.groups = weakref.WeakSet(groups)
        self.left_out = False
        """Whether split or new_group has returned None, which a caller might pass as a group."""
        for group in self.groups:
            group._scope = self


process_scope = Scope()


def _fast_grow(method: F) -> F:
    """Lets a call without arguments skip the method's body, in fast_path.cpp."""
    return standing_for(method, _native.fast_grow(method))


class Group(Collectives, Messages):
    """Processes that communicate. It takes the arguments of init_process_group, and sets no global.

    Every rank must make the same collective calls in the same order. Ranks given as arguments are
    ranks in this group. With `async_op=True` a collective returns a Work. A bad argument raises
    TypeError or ValueError before any data is sent, and the ranks that do make the call get a
    MismatchError. After a rankwise.Error the group has failed. Threads that make blocking
    collectives at the same time need a group each. As a context manager, it closes at the end.

    To catch threads that start together, a blocking collective pauses for 20 ms the first four
    times that the calling thread changes.
    """

    __module__ = "rankwise"

    _scope = process_scope

    def __init__(
        self,
        backend: str = "auto",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        store: Store | None = None,
        device: Any = None,
        timeout: Time | None = None,
        token: str | bytes | None = None,
        join: bool | None = None,
    ) -> None:
        options = (backend, rank, world_size, master_addr, master_port, store, device, timeout)
        self._attach(form(False, *options, token, join))

    def _attach(self, handle: _native.Handle) -> None:
        self._handle, self._rank, self._size = handle, handle.rank, handle.size
        self._key = f"group {next(_numbers)}"
        BY_KEY[self._key] = self
        _handles.add(handle)

    def _child(self, handle: _native.Handle) -> "Group":
        child = wrap(handle)
        child._scope = self._scope
        self._scope.groups.add(child)
        return child

    def _child_or_none(self, handle: _native.Handle | None) -> "Group | None":
        if handle is not None:
            return self._child(handle)
        self._scope.left_out = True
        return None

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def local_rank(self) -> int:
        """This process's number among the group's ranks on its host."""
        return self._handle.local_rank

    @property
    def backend(self) -> str:
        """The backend that was chosen, such as "shm"."""
        return self._handle.backend

    @property
    def device(self) -> str:
        """The GPU that the group uses with NCCL, such as "cuda:0", or "cpu" if it has none yet."""
        index = self._handle.device
        return "cpu" if index is None else f"cuda:{index}"

    @property
    def id(self) -> str:
        """The group's name in errors, the same on all its ranks."""
        return self._handle.id

    @property
    def global_ranks(self) -> list[int]:
        """Each rank's number in the job: its first rank, or for a newcomer the next unused one."""
        return self._handle.global_ranks

    @property
    def timeout(self) -> float:
        """The seconds that each wait of this rank on the group may last. It can be set."""
        return self._handle.timeout

    @timeout.setter
    def timeout(self, timeout: Time) -> None:
        self._handle.timeout = seconds(timeout)

    @native_method
    @collective
    def empty(self, shape: int | Iterable[int], dtype: Any = float) -> "np.ndarray[Any, Any]":
        """Collective. Returns a NumPy array that the group's other ranks on this host can read.

        The group's large calls on it, or on a contiguous slice of it, then save a copy. Shapes and
        dtypes may differ between ranks. It is not initialised, and is freed with its last view.

        - It serves the collectives and sends of the group that made it, on the array or any
          contiguous slice, from 256 KiB up. On several hosts it serves the part of a call that
          stays inside each. Everywhere else it is an ordinary array, also after `shrink()` or
          `grow()`.
        - A collective reads directly only if all the host's senders give shared arrays. Otherwise
          it copies twice, and the result has the same bits.
        - The call takes some system calls on each rank, so make the array once.
        - Peers cannot write it, and a call returns only when they have finished reading. If a call
          raises before that, a peer that was still reading gets the error too, and never a result.
        - Its memory is reserved at once, and does not count against `/dev/shm`. Asking for more
          than the host has available raises.
        - It may outlive its group, and `torch.from_numpy` wraps it.
        - A forked child shares it with its parent, and sees the parent's writes. After a fork, its
          memory is returned only once all ranks have dropped theirs, and have called `empty` again
          or closed the group.
        """
        with refusing(self._handle):
            lengths, element = shape_of(shape), np.dtype(dtype)
            if element.hasobject:
                raise TypeError("an array of Python objects cannot be shared; give a numeric dtype")
            # NumPy checks the shape here, with no memory behind it.
            model = np.broadcast_to(np.empty((), element), (*lengths, *element.shape))
        memory = self._handle.empty(math.prod(model.shape), model.itemsize)
        return np.ndarray(model.shape, model.dtype, memory)

    @native_method
    @collective
    def split(self, color: int | None, key: int | None = None) -> "Group | None":
        """Collective. Ranks with equal `color` form a group, ordered by `key`, then by rank.

        A rank whose color is None gets None.
        """
        with refusing(self._handle):
            numbers = optional_integer(color, "color", 64), optional_integer(key, "key", 64)
        return self._child_or_none(self._handle.split(*numbers))

    @native_method
    @collective
    def split_by_host(self) -> "Group":
        """Collective. Returns a group of the ranks that share this one's host, in their order."""
        return self._child(self._handle.split_by_host())

    @native_method
    @collective
    def new_group(self, ranks: Iterable[int]) -> "Group | None":
        """Collective, with the same list on every rank. Those listed form a group, in that order.

        The other ranks get None.
        """
        with refusing(self._handle):
            members = [integer(rank, "a rank for new_group") for rank in listed(ranks, "ranks")]
        return self._child_or_none(self._handle.new_group(members))

    def subgroup(self, ranks: Iterable[int], timeout: Time | None = None) -> "Group":
        """As new_group, but only the listed ranks call it, and it is not ordered with other calls.

        `timeout` limits the wait for them and becomes the new group's. The default is this group's.
        """
        members = [integer(rank, "a rank for subgroup") for rank in listed(ranks, "ranks")]
        return self._child(self._handle.subgroup(members, optional_seconds(timeout)))

    def shrink(self, timeout: Time | None = None) -> "Group":
        """Collective among the ranks that are left. Returns a group of those, in their old order.

        All get the same group, even if another rank dies meanwhile. Ranks that died, left or closed
        this group are not waited for. Those that have not called it within `timeout`, by default
        the group's, are left out and refused. This group stays failed, or fails now.

        After a partition it works only on the side with the majority of the job's ranks.
        """
        return self._child(self._handle.shrink(optional_seconds(timeout)))

    @_fast_grow
    @collective
    def grow(self, timeout: Time | None = None) -> "Group":
        """Collective. Admits all the newcomers that wait, and returns a group that ranks them last.

        If there are none it returns this group, at the cost of a small all_reduce. A newcomer that
        dies, or takes longer than `timeout` for a step, is left out. This group stays usable.

        If a newcomer cannot connect, the job logs a warning and goes on without this call's
        newcomers, who get the error. If a member is lost, it raises as any collective does, and the
        newcomers go on waiting. Global ranks are never reused: a newcomer gets the next free
        number, of 1,048,576 in the life of a job. A job of one rank can be found from its first
        `grow()` on.
        """
        with refusing(self._handle):
            limit = optional_seconds(timeout)
        larger = self._handle.grow(limit)
        return self if larger is None else self._child(larger)

    def history(self) -> list[CallRecord]:
        """This rank's last 1024 collectives and 1024 messages on the group, oldest first.

        Any thread may ask at any time, also after a failure or close().

        So that recording costs nothing, a collective of up to 8 KiB in shared memory is timed by
        its wait alone, and can read a microsecond short.
        """
        return [record_of(call) for call in self._handle.history()]

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the histories of all ranks that are still in the job, for Perfetto or Chrome.

        It is not collective: the other ranks answer whatever they are doing.

        Ranks that are gone have no entries, jobs of over 195 ranks may have fewer for each, and
        ranks line up as well as their hosts' clocks do.
        """
        self._handle.export_trace(os.fsencode(path))

    def abort(self, reason: str = "") -> None:
        """Fails the group on every rank with AbortedError, and ends the calls in flight."""
        self._handle.abort(str(reason).encode(errors="backslashreplace"))

    def close(self) -> None:
        """Leaves the group, once its started collectives have finished.

        Closing the first group of a job also closes those split from it.
        """
        self._handle.close(True)

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # After an exception the other ranks may never make the calls that are in flight.
        self._handle.close(kind is None)

    def __reduce__(self) -> Any:
        raise TypeError("a Group cannot be pickled or copied; it belongs to its process")

    def __repr__(self) -> str:
        return f'<rankwise.Group "{self.id}": rank {self.rank} of {self.size} on {self.backend}>'


def handle_of(group: Group) -> _native.Handle:
    """Returns the native group, for the package's own use with the module `calls`."""
    return group._handle


def reconnect(group: Group, replacement: Group) -> None:
    """Makes a failed `group` work again, on the connections of a new one with the same ranks."""
    group._attach(replacement._handle)


def wrap(handle: _native.Handle) -> Group:
    group = Group.__new__(Group)
    group._attach(handle)
    return group


_native.wrap_default_group_with(wrap)
# Errors name the innermost line that is neither rankwise's nor another library's.
_native.enable_stacks(
    os.fsencode(os.path.dirname(os.path.dirname(__file__)) + os.sep),
    [os.fsencode(os.path.dirname(os.__file__) + os.sep)],
)


def form(
    as_default: bool,
    backend: str,
    rank: int | None,
    world_size: int | None,
    master_addr: str | None,
    master_port: int | None,
    store: Store | None,
    device: Any,
    timeout: Time | None,
    token: str | bytes | None,
    join: bool | None,
) -> _native.Handle:
    if not isinstance(join, bool | None):
        raise TypeError(f"join must be True or False, not {type(join).__name__}")
    return _native.join(
        as_default,
        text(backend, "backend"),
        optional_integer(rank, "rank"),
        optional_integer(world_size, "world_size"),
        optional_text(master_addr, "master_addr"),
        optional_integer(master_port, "master_port"),
        store if isinstance(store, _native.RendezvousStore | None) else native_store(store),
        None if device is None else str(device),
        optional_seconds(timeout),
        optional_text(token, "token"),
        join,
        os.fsencode(nccl_of_wheel()),
    )


def nccl_of_wheel() -> str:
    """Returns the path of the library in the nvidia-nccl wheel, or "".

    It is preferred to the system's, because a framework that is imported later expects it.
    """
    paths = (os.path.join(entry, "nvidia", "nccl", "lib", "libnccl.so.2") for entry in sys.path)
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), "")


@atexit.register
def close_all() -> None:
    """Finishes the started calls and leaves every group, before Python frees the arrays."""
    # After an uncaught exception, the other ranks may never make the calls that are in flight.
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(KeyboardInterrupt):
            for handle in list(_handles):
                handle.drain()
    for handle in list(_handles):
        with contextlib.suppress(KeyboardInterrupt):  # It only cuts the closing short.
            handle.close(False)
