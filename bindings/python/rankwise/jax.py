"""The calls for JAX on the CPU. They work inside jit, grad, vmap, scan and cond, and keep the
program's order. Importing this module imports JAX.

Each takes and returns JAX arrays, and changes none. All ranks must also differentiate the same
calls, since the derivative of a call is a call.
"""

from typing import Any

import jax
import jax.numpy as jnp

from rankwise import _native
from rankwise._core.arguments import integer
from rankwise._core.calls import refusing
from rankwise._core.group import Group, handle_of
from rankwise._core.op import ANY_SOURCE, Op
from rankwise._core.plans import share_of
from rankwise._core.world import DEFAULT, chosen, is_default
from rankwise._jax import loops, rules
from rankwise._jax.primitive import OPERATORS, TAKES_ROW_PER_RANK, Call, Kind
from rankwise._jax.pytrees import call_on_leaves

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scan",
    "scatter",
    "sendrecv",
]

rules.register()
loops.register()


def barrier(*, group: Group | None = DEFAULT) -> None:
    """Holds up the later calls until every rank has come here."""
    _collective(group, Kind.BARRIER, jnp.zeros(0, jnp.uint8))


def broadcast(x: Any, src: int = 0, *, group: Group | None = DEFAULT) -> Any:
    """Returns the `x` of `src`, which may be a pytree. The others give one of the same shapes."""
    return _collective(group, Kind.BROADCAST, x, root=("src", src))


def all_reduce(x: Any, op: str = "sum", *, group: Group | None = DEFAULT) -> Any:
    """Returns the reduction of the ranks' `x`, which may be a pytree."""
    return _collective(group, Kind.ALL_REDUCE, x, op)


def reduce(x: Any, dst: int = 0, op: str = "sum", *, group: Group | None = DEFAULT) -> Any:
    """Returns the reduction on `dst`, and zeros elsewhere."""
    return _collective(group, Kind.REDUCE, x, op, ("dst", dst))


def scan(x: Any, op: str = "sum", exclusive: bool = False, *, group: Group | None = DEFAULT) -> Any:
    """Returns on rank r the reduction over ranks 0 to r, or with `exclusive` to r - 1."""
    return _collective(group, Kind.EXCLUSIVE_SCAN if exclusive else Kind.SCAN, x, op)


def all_gather(x: Any, *, group: Group | None = DEFAULT) -> Any:
    """Returns the ranks' `x` stacked in rank order."""
    return _collective(group, Kind.ALL_GATHER, x)


def gather(x: Any, dst: int = 0, *, group: Group | None = DEFAULT) -> Any:
    """Returns the ranks' `x` stacked on `dst`, and zeros of that shape elsewhere."""
    return _collective(group, Kind.GATHER, x, root=("dst", dst))


def scatter(x: Any, src: int = 0, *, group: Group | None = DEFAULT) -> Any:
    """Returns this rank's part of the `x` of `src`. The others give an `x` of the same shape."""
    return _collective(group, Kind.SCATTER, x, root=("src", src))


def reduce_scatter(x: Any, op: str = "sum", *, group: Group | None = DEFAULT) -> Any:
    """Returns this rank's part of the reduction."""
    return _collective(group, Kind.REDUCE_SCATTER, x, op)


def all_to_all(x: Any, *, group: Group | None = DEFAULT) -> Any:
    """Sends part r of `x` to rank r, and returns the parts that arrive, shaped like `x`."""
    return _collective(group, Kind.ALL_TO_ALL, x)


def sendrecv(
    x: Any,
    dst: int | None,
    out: Any,
    src: int | None,
    tag: int = 0,
    *,
    group: Group | None = DEFAULT,
) -> Any:
    """Sends `x` to `dst`, and returns what `src` sends, which has the dtype and shape of `out`.

    A side whose peer is None is skipped. Without a source the result is `out`.
    """
    ranks = _chosen(group)
    sides = (Op(_native.SEND, peer=dst, tag=tag), Op(_native.RECV, peer=src, tag=tag))
    with refusing(handle_of(ranks), *sides):
        if src is ANY_SOURCE:  # type: ignore[comparison-overlap]
            raise ValueError("rankwise.jax.sendrecv cannot receive from any rank; give src")
        peers = [
            None if peer is None else _rank(ranks, name, peer)
            for name, peer in (("dst", dst), ("src", src))
        ]
        sent = jnp.asarray(out if x is None and dst is None else x)
        like = jnp.asarray(x if out is None and src is None else out)
        if sent.dtype != like.dtype:
            raise TypeError(f"sendrecv: x is {sent.dtype} and out is {like.dtype}")
        tag = integer(tag, "tag", 64)
    return Call.on(ranks, Kind.SENDRECV, peer=peers[0], source=peers[1], tag=tag)(sent, like)


def _chosen(group: Group | None) -> Group:
    worker = _native.current.worker
    if worker is not None and worker._is_thread and is_default(group):
        raise ValueError(
            "workers that are threads share JAX's compiled functions, which would keep one "
            "worker's group for all; pass group=rw.worker().group, through a static argument"
        )
    return chosen(group)


def _rank(group: Group, name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known while the function is traced; make it static")
    if not 0 <= (rank := integer(value, name)) < group.size:
        raise ValueError(
            f'{name} is {rank}, but group "{group.id}" has ranks 0 to {group.size - 1}'
        )
    return rank


def _collective(
    group: Group | None, kind: Kind, x: Any, op: str = "sum", root: tuple[str, int] = ("src", 0)
) -> Any:
    ranks = _chosen(group)
    with refusing(handle_of(ranks)):
        name = str(op).strip().lower()
        if name not in OPERATORS:
            raise ValueError(f'unknown operator "{op}"; use one of {", ".join(OPERATORS)}')
        call = Call.on(ranks, kind, op=name, peer=_rank(ranks, *root))
        takes_trees = kind in (Kind.ALL_REDUCE, Kind.BROADCAST)
        x = jax.tree.map(jnp.asarray, x) if takes_trees else jnp.asarray(x)
        if kind in TAKES_ROW_PER_RANK:
            part = share_of(x.shape, ranks.size, kind.name.lower())
    if takes_trees:
        return call_on_leaves(call, x)
    if kind not in TAKES_ROW_PER_RANK:
        return call(x)
    result = call(x.reshape(ranks.size, *part))
    return result.reshape(x.shape) if kind == Kind.ALL_TO_ALL else result
