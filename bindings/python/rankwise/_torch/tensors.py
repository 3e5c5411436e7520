"""Tensors as the arguments of native calls."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise._arrays import torch_memory, views
from rankwise._arrays.views import View
from rankwise._core.op import Op

Run = Callable[[Op], Any]
Action = Op | Callable[[Run], None]
"""One native call, or a function that makes blocking ones, with copies before and after."""

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def view(tensor: Tensor) -> View:
    """Views the tensor's own memory, whatever its strides."""
    try:
        return views.view_tensor(tensor)[0]
    except TypeError:
        if tensor.is_quantized or _has_dlpack_name(tensor.dtype):
            raise
        return views.view_tensor(tensor.detach().view(_SAME_SIZE[tensor.element_size()]))[0]


@functools.cache
def _has_dlpack_name(dtype: torch.dtype) -> bool:
    """Some dtypes, such as bits8, cannot be exported."""
    try:
        views.view_tensor(torch.empty(0, dtype=dtype, device="cpu"))
    except TypeError:
        return False
    return True


def target(tensor: Tensor) -> View:
    """Views a tensor that the call writes."""
    array = view(tensor)
    torch_memory.mark_written(tensor)
    return array


def source(tensor: Tensor) -> View:
    """Views a tensor that the call only reads."""
    try:
        return view(tensor)
    except ValueError:
        return view(tensor.resolve_conj().resolve_neg())


def alias(tensor: Tensor) -> Tensor:
    """An alias for torch's own operators, which would crash on a tensor without memory."""
    source(tensor)
    detached: Tensor = torch_memory.unwrap(tensor).detach()
    return detached


def stable_alias(tensor: Tensor) -> Tensor:
    """An alias for an action that may run on another thread. It stays on the tensor's present
    memory, even if the program then gives the tensor another storage or frees this one.
    """
    x = alias(tensor).resolve_conj().resolve_neg()
    if not x.is_cpu or x.numel() == 0:
        return x
    return x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())


def writable_alias(tensor: Tensor) -> Tensor:
    """As stable_alias, for a tensor that the call writes."""
    target(tensor)
    return stable_alias(tensor)


def tensors_in(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"a rank takes part with one tensor or list, not {len(tensors)}")
    return tensors[0]


def one_per_rank(tensors: Sequence[Tensor], size: int, like: Tensor) -> Sequence[Tensor]:
    if len(tensors) != size:
        raise ValueError(f"the list has {len(tensors)} tensors, and the group {size} ranks")
    for tensor in tensors:
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            raise ValueError(
                f"a tensor of the list is {tensor.dtype} on {tensor.device}, and the other "
                f"argument {like.dtype} on {like.device}"
            )
    return tensors


def fill(tensor: Tensor, values: Tensor) -> None:
    """`tensor` comes from writable_alias."""
    if tensor.numel() != values.numel():
        raise ValueError(f"{values.numel()} elements arrived for a tensor of {tensor.numel()}")
    with torch.inference_mode():  # The caller may have been in it, on another thread.
        tensor.data.copy_(values.reshape(tensor.shape))


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Returns all their elements as one flat tensor."""
    flat = [alias(tensor).reshape(-1) for tensor in tensors]
    return torch.cat(flat, out=flat[0].new_empty(0))  # `out` keeps autocast away.


def perform(action: Action, run: Run) -> None:
    if isinstance(action, Op):
        run(action)
    else:
        action(run)


def sequence(actions: Sequence[Action]) -> Action:
    def perform_all(run: Run) -> None:
        for action in actions:
            perform(action, run)

    return actions[0] if len(actions) == 1 else perform_all
