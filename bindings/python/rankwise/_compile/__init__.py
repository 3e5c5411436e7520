"""What torch.compile traces in place of a call of rankwise. It is imported when first traced."""

from typing import Any

import torch

from rankwise._compile.graph_calls import IN_GRAPH
from rankwise._core import work
from rankwise._core.methods import METHODS
from rankwise._core.world import DEFAULT, chosen

_REASON = (
    "only rankwise's blocking calls on tensors can be part of a graph, and a receive must name its "
    "source"
)

# After a graph break, the call runs as usual, and its body must not be compiled in turn.
for _method in METHODS:
    _method._fallback = torch.compiler.disable(_method._fallback, reason=_REASON)
work.Work.wait = torch.compiler.disable(work.Work.wait, reason=_REASON)  # type: ignore[method-assign]


def trace(callee: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """`callee` is a native callable: a method of Group, or a function that calls one."""
    name = callee.__name__
    if not callee._is_method:
        others = {key: value for key, value in named.items() if key != "group"}
        return getattr(chosen(named.get("group", DEFAULT)), name)(*arguments, **others)
    if name in IN_GRAPH and not named.get("async_op"):
        others = {key: value for key, value in named.items() if key != "async_op"}
        result = IN_GRAPH[name](*arguments, **others)
        if result is not NotImplemented:
            return result
    return callee._fallback(*arguments, **named)
