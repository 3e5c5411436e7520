"""How the primitive behaves under differentiation and vmap.

The ranks together compute one function of all their inputs, and its derivative is that of the sum
of their losses. So the transpose of a linear call is again a call.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from rankwise._jax.primitive import GIVES_ROW_PER_RANK, TAKES_ROW_PER_RANK, Call, Kind, primitive

_TRANSPOSES = {
    Kind.ALL_REDUCE: Kind.ALL_REDUCE,
    Kind.BROADCAST: Kind.REDUCE,
    Kind.REDUCE: Kind.BROADCAST,
    Kind.ALL_GATHER: Kind.REDUCE_SCATTER,
    Kind.REDUCE_SCATTER: Kind.ALL_GATHER,
    Kind.GATHER: Kind.SCATTER,
    Kind.SCATTER: Kind.GATHER,
    Kind.ALL_TO_ALL: Kind.ALL_TO_ALL,
}
_NONLINEAR: dict[str, Any] = {"prod": jnp.prod, "min": jnp.min, "max": jnp.max}


def _rows_combined(call: Call) -> int:
    """Returns how many ranks' inputs this rank's result depends on. They are the first ones."""
    if call.kind == Kind.REDUCE:
        return call.size if call.peer == call.rank else 0
    return {Kind.SCAN: call.rank + 1, Kind.EXCLUSIVE_SCAN: call.rank}.get(call.kind, call.size)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    result = call(*primals)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    tangents = [ad.instantiate_zeros(each) for each in tangents]
    if call.op not in _NONLINEAR:
        return result, call(*tangents)
    # Each rank collects the terms of its result, and JAX differentiates their reduction.
    collect = call.then(Kind.ALL_TO_ALL if call.kind == Kind.REDUCE_SCATTER else Kind.ALL_GATHER)
    terms, changes, rows = collect(*primals), collect(*tangents), _rows_combined(call)
    if rows == 0:
        return result, changes[:0].sum(0)
    return result, jax.jvp(lambda x: _NONLINEAR[call.op](x[:rows], 0), [terms], [changes])[1]


def _transpose(cotangent: Any, *arrays: Any, call: Call) -> list[Any]:
    # A rank that does not use its result must still take part.
    cotangent = ad.instantiate_zeros(cotangent)
    if call.kind == Kind.SENDRECV:
        x = arrays[0].aval if ad.is_undefined_primal(arrays[0]) else arrays[0]
        back = call._replace(peer=call.source, source=call.peer)
        cotangents = [
            back(cotangent, jnp.zeros(x.shape, x.dtype)),
            cotangent if call.source is None else None,
        ]
        return [
            each if ad.is_undefined_primal(array) else None
            for each, array in zip(cotangents, arrays, strict=True)
        ]
    if call.op == "avg":
        cotangent = cotangent / (_rows_combined(call) or call.size)
    if call.kind in _TRANSPOSES:
        return [call.then(_TRANSPOSES[call.kind])(cotangent)]
    first_user = call.rank + (call.kind == Kind.EXCLUSIVE_SCAN)
    return [call.then(Kind.ALL_GATHER)(cotangent)[first_user:].sum(0)]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, int]:
    """The batch becomes the first dimension of each rank's part, so that one call serves it."""
    pairs = list(zip(arrays, axes, strict=True))
    length = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [batching.bdim_at_front(array, axis, length) for array, axis in pairs]
    if call.kind in TAKES_ROW_PER_RANK:
        moved = [jnp.swapaxes(moved[0], 0, 1)]
    return call(*moved), int(call.kind in GIVES_ROW_PER_RANK)


def register() -> None:
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
