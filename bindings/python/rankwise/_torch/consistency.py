"""Compares between ranks what a call of torch's means, where the native call does not show it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

import rankwise
from rankwise import _native
from rankwise._arrays.torch_internals import base_of
from rankwise._core.op import Op
from rankwise._torch.tensors import Action, Run


def is_complex_as_real(x: Tensor) -> bool:
    base = base_of(x)
    if base is None or not base.is_complex() or x.is_complex() or x.shape[-1:] != (2,):
        return False
    return bool(x.stride(-1) == 1)


def flag_if_complex(action: Action, x: Tensor) -> Action:
    """torch turns a complex tensor into pairs of reals, which must not meet a real tensor."""
    return _flagged(action) if is_complex_as_real(x) else action


def _flagged(action: Action) -> Action:
    def flag(op: Op) -> Op:
        op.variant |= _native.FROM_COMPLEX
        return op

    if isinstance(action, Op):
        return flag(action)
    return lambda run: action(lambda op: run(flag(op)))


def require_same_call(description: str, global_ranks: Sequence[int], run: Run) -> None:
    """Collective. Raises MismatchError on every rank unless all describe their call alike."""
    text = np.frombuffer(description.encode(), np.uint8)
    sides: dict[str, list[int]] = {}
    for rank, part in zip(global_ranks, run(Op(_native.ALL_GATHER_OBJECT, text)), strict=True):
        sides.setdefault(part.tobytes().decode(errors="replace"), []).append(rank)
    if len(sides) == 1:
        return
    majority = max(sides.values(), key=len)  # On a tie it is the side of the first rank.
    lines = [
        f"  rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}   {call}"
        for call, ranks in sides.items()
    ]
    advice = "Every rank must make the same collective calls in the same order."
    raise rankwise.MismatchError(
        "\n".join(["a call differs between ranks", *lines, advice]),
        sorted(set(global_ranks) - set(majority)),
    )
