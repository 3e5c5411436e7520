"""Keeps calls in the program's order: inside a compiled function, and beside the plain calls."""

import functools

import jax
from jax._src.dispatch import runtime_tokens
from jax.extend.core import Effect

from rankwise import _native
from rankwise._core.group import BY_KEY


@functools.cache
def ordered_effect() -> Effect:
    """Returns the effect of JAX's ordered callbacks, which all its transformations keep in order.

    JAX has no public way to declare another ordered effect.
    """
    [effect] = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None, ordered=True))().effects
    _native.await_earlier_calls_with(_await_dispatched_calls)
    # A compiled function holds the group that was the default when it was traced.
    _native.on_new_default_group(jax.clear_caches)
    return effect  # type: ignore[no-any-return]


def _await_dispatched_calls() -> None:
    try:
        jax.effects_barrier()
    except BaseException as error:
        if isinstance(error, jax.errors.JaxRuntimeError):
            # JAX would pass the error on to every later function, with no public way to end that.
            runtime_tokens.clear()
            if "rankwise: " in str(error):
                return  # The group has the error, with its type.
        # This call is left out, and so may be some in the function that failed, on any group. The
        # other ranks must not pair theirs with later ones.
        for group in list(BY_KEY.values()):
            group.abort(f"{type(error).__name__} while it waited for its jitted functions")
        raise
