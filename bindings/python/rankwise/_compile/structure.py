"""Takes a tree apart for the operator, and puts it together again there.

An operator takes only tensors, numbers and text, so the structure travels as a Python literal. With
it, a compiled call matches the same call on a rank that runs eagerly.
"""

import ast
import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch


def flatten(tree: Any, leaves: list[torch.Tensor]) -> str | None:
    """Appends the tensors to `leaves`, and returns the structure, or None if it cannot be written.

    A container is written as its kind, its keys or field names, and its items.
    """
    if isinstance(tree, torch.Tensor):
        leaves.append(tree)
        return "..."
    if tree is None:
        return "None"
    if isinstance(tree, dict):
        kind, keys, items = "dict", list(tree), list(tree.values())
    elif isinstance(tree, list | tuple):
        kind = "list" if isinstance(tree, list) else "tuple"
        keys, items = list(getattr(tree, "_fields", ())), list(tree)
    else:
        return None
    parts = [flatten(item, leaves) for item in items]
    if any(part is None for part in parts) or not all(type(key) in (str, int) for key in keys):
        return None
    written_keys = "".join(f"{key!r}," for key in keys)
    written_items = "".join(f"{part}," for part in parts)
    return f"('{kind}',({written_keys}),({written_items}))"


def unflatten(structure: str, leaves: list[torch.Tensor]) -> Any:
    return _build(_parse(structure), iter(leaves))


_parse = functools.cache(ast.literal_eval)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", fields, rename=True)


def _build(node: Any, leaves: Iterator[torch.Tensor]) -> Any:
    if not isinstance(node, tuple):
        return None if node is None else next(leaves)
    kind, keys, nodes = node
    items = [_build(each, leaves) for each in nodes]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if kind == "list":
        return items
    return _named_tuple(keys)(*items) if keys else tuple(items)
