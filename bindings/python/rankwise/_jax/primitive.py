"""The one primitive that stands for every call, and its way into native/xla_handler.cpp."""

import enum
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rankwise import _native
from rankwise._core.group import Group, handle_of
from rankwise._jax.ordering import ordered_effect

OPERATORS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")
"""In the order of rw_op in rankwise_c.h."""
_NO_PEER = -2


class Kind(enum.IntEnum):
    """The values of rw_kind in rankwise_c.h."""

    BARRIER = 0
    BROADCAST = 1
    ALL_REDUCE = 2
    REDUCE = 3
    ALL_GATHER = 4
    GATHER = 5
    SCATTER = 6
    REDUCE_SCATTER = 7
    ALL_TO_ALL = 8
    SCAN = 9
    EXCLUSIVE_SCAN = 10
    SENDRECV = 11


TAKES_ROW_PER_RANK = (Kind.SCATTER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
GIVES_ROW_PER_RANK = (Kind.ALL_GATHER, Kind.GATHER, Kind.ALL_TO_ALL)

_numbers: "weakref.WeakKeyDictionary[_native.Handle, int]" = weakref.WeakKeyDictionary()


class Call(NamedTuple):
    """All of a call but its arrays. They are `x`, and for sendrecv also `out`."""

    group: int
    rank: int
    size: int
    kind: Kind
    op: str = "sum"
    peer: int | None = 0
    source: int | None = None
    tag: int = 0
    dtype_name: str = ""
    """What the ranks compare, in place of the name of the array's dtype."""

    @classmethod
    def on(cls, group: Group, kind: Kind, **fields: Any) -> "Call":
        handle = handle_of(group)
        if handle not in _numbers:
            _numbers[handle] = _native.add_xla_group(handle)
            weakref.finalize(handle, _native.remove_xla_group, _numbers[handle]).atexit = False
        return cls(_numbers[handle], group.rank, group.size, kind, **fields)

    def __call__(self, *arrays: Any) -> Any:
        return primitive.bind(*arrays, call=self)

    def then(self, kind: Kind, op: str = "sum") -> "Call":
        """Returns another call on the same group, with the same root."""
        return self._replace(kind=kind, op=op)


primitive = Primitive("rankwise")


@functools.lru_cache(maxsize=1024)
def _compiled(call: Call) -> Callable[..., Any]:
    return jax.jit(lambda *arrays: call(*arrays))


def _run_now(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call)(*arrays)


def _describe_result(*arrays: Any, call: Call) -> tuple[Any, set[Any]]:
    like = arrays[-1]
    if jax.numpy.issubdtype(like.dtype, jax.dtypes.prng_key):
        raise TypeError("a random key cannot be sent as it is; pass jax.random.key_data(key)")
    shape = like.shape[1:] if call.kind in TAKES_ROW_PER_RANK else like.shape
    if call.kind in GIVES_ROW_PER_RANK:
        shape = (call.size, *shape)
    return jax.core.ShapedArray(shape, like.dtype), {ordered_effect()}


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, call: Call) -> Sequence[Any]:
    """The call takes and gives a token, by which XLA orders it."""
    [token], effect = jax.make_jaxpr(jax.lax.create_token)().out_avals, ordered_effect()
    with_tokens = context.replace(
        avals_in=[*context.avals_in, token], avals_out=[*context.avals_out, token]
    )
    dtype = np.dtype(context.avals_out[0].dtype)
    peers = [_NO_PEER if peer is None else peer for peer in (call.peer, call.source)]
    numbers = [call.group, call.kind, OPERATORS.index(call.op), *peers, call.tag, dtype.itemsize]
    result, next_token = jax.ffi.ffi_lowering("rankwise", has_side_effect=True)(
        with_tokens,
        *arrays,
        context.tokens_in.get(effect),
        call=np.array(numbers, np.int64),
        dtype=call.dtype_name or dtype.name,
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: next_token})))
    return [result]


jax.ffi.register_ffi_target("rankwise", _native.xla_handler(), platform="cpu")
primitive.def_impl(_run_now)
primitive.def_effectful_abstract_eval(_describe_result)
mlir.register_lowering(primitive, _lower, platform="cpu")
