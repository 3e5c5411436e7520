"""The methods of Group that pass a message between two ranks."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rankwise import _native
from rankwise._core import calls, plans
from rankwise._core.arguments import integer, listed
from rankwise._core.methods import fast_path, native_method
from rankwise._core.op import ANY_SOURCE, Op, Source
from rankwise._core.work import Work


class P2POp(NamedTuple):
    """One send or receive of `batch_p2p`."""

    op: str | Callable[..., Any]
    """Either "send" or "recv"; or the function `isend` or `irecv`, or its name."""
    x: Any
    peer: Source
    tag: int = 0


class Message(NamedTuple):
    """A message that waits for its receive, as `probe` finds it."""

    source: int
    size: int
    """Its number of elements, which for an object are bytes."""
    dtype: "np.dtype[Any]"
    """For other elements than NumPy's own numbers, it is a void type of their size."""
    is_object: bool


class Messages(_native.GroupBase):
    def _message(self, kind: int, x: Any, peer: Source | None, tag: int) -> Op:
        op = Op(kind, peer=peer, tag=tag)
        try:
            plans.add_payload(op, x)
        except BaseException as error:
            calls.refuse(self._handle, error, op)
            raise
        return op

    @fast_path
    def send(self, x: Any, dst: int, tag: int = 0) -> None:
        """Sends `x`. Messages with the same sender, receiver and tag arrive in order.

        Up to 8 KiB it returns at once. A longer send may wait for its receive, and does from 64 KiB
        in shared memory and from 128 KiB over TCP.

        A rank can always send 32 MiB of short messages to another that has not received them,
        counting 64 bytes extra for each. At most 4 MiB later it is held back: `send` waits until
        the receiver takes some, and `isend` finishes only with its receive. If the receiver
        meanwhile waits for a later message, both get an error after 5 seconds, or at the timeout if
        either sends or receives on several threads. Sends that have returned are delivered even if
        their rank then closes the group or exits.
        """
        calls.run(self._handle, self._message(_native.SEND, x, dst, tag))

    @fast_path
    def recv(self, x: Any, src: Source = ANY_SOURCE, tag: int = 0) -> int:
        """Fills `x` from `src`, or from any rank, and returns the sender.

        The message must have the dtype and the number of elements of `x`, and its shape unless one
        of them is flat.
        """
        return int(calls.run(self._handle, self._message(_native.RECV, x, src, tag)))

    @native_method
    def recv_v(self, dtype: Any, src: Source = ANY_SOURCE, tag: int = 0) -> Any:
        """Receives a message of that dtype and of any length, and returns it as a flat array."""
        return calls.run(self._handle, self._message(_native.RECV_V, dtype, src, tag))

    @fast_path
    def sendrecv(
        self, x: Any, dst: int | None, out: Any, src: Source | None, tag: int = 0
    ) -> int | None:
        """Sends `x` to `dst` while it fills `out` from `src`, and returns the sender.

        A side whose peer is None is skipped. `x` and `out` may overlap.
        """
        if src is None:
            return None if dst is None else self.send(x, dst, tag)
        if dst is None:
            return self.recv(out, src, tag)
        send, receive = Op(_native.SEND, peer=dst, tag=tag), Op(_native.RECV, peer=src, tag=tag)
        with calls.refusing(self._handle, send, receive):
            plans.add_exchange(send, x, receive, out)
        return calls.run_pair(self._handle, send, receive)

    @native_method
    def probe(self, src: Source = ANY_SOURCE, tag: int = 0, *, wait: bool = True) -> Message | None:
        """Describes a message that no receive has taken, and leaves it for the next one.

        Without `wait` it returns at once, with None if there is no such message.
        """
        found = _native.probe(self._handle, src, integer(tag, "tag", 64), bool(wait))
        if found is None:
            return None
        source, size, name, itemsize, is_object = found
        is_number = name in np.sctypeDict and np.dtype(name).itemsize == itemsize
        return Message(source, size, np.dtype(name if is_number else f"V{itemsize}"), is_object)

    @native_method
    def isend(self, x: Any, dst: int, tag: int = 0) -> Work:
        """Starts a send, which goes on while the caller computes."""
        return calls.start(self._handle, self._message(_native.SEND, x, dst, tag))

    @native_method
    def irecv(self, x: Any, src: Source = ANY_SOURCE, tag: int = 0) -> Work:
        """Starts a receive, which goes on while the caller computes. `wait` returns the sender."""
        return calls.start(self._handle, self._message(_native.RECV, x, src, tag))

    @native_method
    def batch_p2p(self, ops: Iterable[P2POp | tuple[Any, ...]]) -> list[Work]:
        """Starts sends and receives together, and returns a Work for each.

        Each is a P2POp, or a tuple such as `("send", x, peer)` or `("recv", x, peer, tag)`. If one
        has a bad argument, none starts.
        """
        entries = [_read_entry(op) for op in listed(ops, "ops")]
        batch = [op for op, _ in entries]
        with calls.refusing(self._handle, *batch):
            for op, x in entries:
                plans.add_payload(op, x)
        return calls.start_batch(self._handle, batch)

    @native_method
    def send_object(self, obj: Any, dst: int, tag: int = 0) -> None:
        """Sends `obj` to a recv_object."""
        calls.run(self._handle, self._message(_native.SEND_OBJECT, obj, dst, tag))

    @native_method
    def isend_object(self, obj: Any, dst: int, tag: int = 0) -> Work:
        """Starts a send_object. `obj` is pickled before it returns."""
        return calls.start(self._handle, self._message(_native.SEND_OBJECT, obj, dst, tag))

    @native_method
    def irecv_object(self, src: Source = ANY_SOURCE, tag: int = 0) -> Work:
        """Starts a recv_object. `wait` returns the object."""
        return calls.start(self._handle, self._message(_native.RECV_OBJECT, None, src, tag))

    @native_method
    def recv_object(self, src: Source = ANY_SOURCE, tag: int = 0) -> Any:
        """Returns the object that `src`, or any rank, sends."""
        return calls.run(self._handle, self._message(_native.RECV_OBJECT, None, src, tag))


def _read_entry(entry: Any) -> tuple[Op, Any]:
    if not isinstance(entry, tuple | list) or len(entry) not in (3, 4):
        raise TypeError("batch_p2p takes P2POps, or tuples of (op, x, peer) or (op, x, peer, tag)")
    op, x, peer, tag = (*entry, 0)[:4]
    name = str(getattr(op, "__name__", op)).strip().lower()
    if name in ("send", "isend"):
        return Op(_native.SEND, peer=peer, tag=tag), x
    if name in ("recv", "irecv"):
        return Op(_native.RECV, peer=peer, tag=tag), x
    raise ValueError(f'batch_p2p: op is {op!r}; use "send" or "recv"')
