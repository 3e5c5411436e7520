"""Makes an element-wise call on all the leaves of a pytree."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankwise._jax.primitive import Call, Kind

_LARGE_BYTES = 64 << 10
"""From this size on, a call of its own costs a leaf less than being copied twice."""


def call_on_leaves(call: Call, tree: Any) -> Any:
    with_paths, structure = jax.tree.flatten_with_path(tree)
    leaves = [jnp.asarray(leaf) for _, leaf in with_paths]
    if jax.tree_util.treedef_is_leaf(structure) and leaves:
        return call(leaves[0])

    # The ranks compare their trees as the name of a dtype, in a call that has no elements.
    paths = [jax.tree_util.keystr(path) for path, _ in with_paths]
    words = [f"{path}: {x.dtype}{list(x.shape)}" for path, x in zip(paths, leaves, strict=True)]
    compare = call.then(Kind.ALL_GATHER)._replace(dtype_name=f"{{{', '.join(words)}}}")
    compare(jnp.zeros(0, jnp.uint8))

    batches: dict[object, list[int]] = defaultdict(list)
    for index, leaf in enumerate(leaves):
        batches[index if leaf.nbytes >= _LARGE_BYTES else leaf.dtype.name].append(index)
    for indices in batches.values():
        joined = call(jnp.concatenate([leaves[index].ravel() for index in indices]))
        ends = np.cumsum([leaves[index].size for index in indices])
        for index, part in zip(indices, jnp.split(joined, ends[:-1]), strict=True):
            leaves[index] = part.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)
