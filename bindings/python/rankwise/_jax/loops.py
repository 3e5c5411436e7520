"""Keeps calls inside a scan that is being differentiated.

JAX moves whatever depends only on constants out of such a loop, even if it has an ordered effect. A
rank that only receives would then make one call where its peer makes many. JAX has no public way to
prevent that, so this module wraps the two functions that do it, of which one is private.
"""

from typing import Any

from jax._src.lax.control_flow import loops
from jax.extend.core import jaxprs_in_params
from jax.extend.core.primitives import scan_p
from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules

from rankwise._jax.primitive import primitive

_hoist: Any = loops._scan_known_hoisting
_split_for_checkpoint: Any = partial_eval_jaxpr_custom_rules[scan_p]


def _has_call(equations: Any) -> bool:
    return any(
        each.primitive is primitive
        or any(_has_call(inner.eqns) for inner in jaxprs_in_params(each.params))
        for each in equations
        if each.effects
    )


def _hoist_unless_it_has_a_call(body: Any, constants: Any, residuals: int) -> Any:
    if _has_call(body.eqns):
        return body, constants, [False] * residuals, []
    return _hoist(body, constants, residuals)


def _split_unless_it_moves_a_call(*arguments: Any) -> Any:
    """Under jax.checkpoint the move cannot be switched off, so it is refused."""
    result = _split_for_checkpoint(*arguments)
    *moved, _loop = result[0].params["call_jaxpr"].eqns
    if _has_call(moved):
        raise NotImplementedError(
            "a scan inside jax.checkpoint has a call of rankwise.jax whose arguments are the same "
            "in every turn, so JAX would make it only once. Move the call out of the loop, or "
            "apply jax.checkpoint to the loop's body"
        )
    return result


def register() -> None:
    loops._scan_known_hoisting = _hoist_unless_it_has_a_call
    partial_eval_jaxpr_custom_rules[scan_p] = _split_unless_it_moves_a_call
