"""The effects that JAX records in a jaxpr: prints and other callbacks, references, collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from accelbuf.compat.jaxprs import is_jaxpr, open_jaxpr


def has_collectives(jaxpr: Any) -> bool:
    return any(type(effect).__name__ == "NamedAxisEffect" for effect in jaxpr.effects)


def outward(jaxpr: Any) -> set[Any]:
    """The jaxpr's effects, except those on mutable array references that it creates itself."""
    return {x for x in jaxpr.effects if not type(x).__name__.startswith("InternalMutableArray")}


def takes_references(jaxpr: Any) -> bool:
    return any(hasattr(aval, "inner_aval") for aval in jaxpr.in_avals)


def can_be_silenced(jaxpr: Any) -> bool:
    """Whether the jaxpr's only effects are callbacks with no result, which can be dropped."""
    return not _silenced(jaxpr).effects


def quietly(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Calls `function` without its prints and other callbacks that give no result."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    results = core.jaxpr_as_fun(_silenced(jaxpr))(*arrays)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _silenced(jaxpr: Any) -> Any:
    """The jaxpr without the callbacks that give no result, at any depth."""
    inner = open_jaxpr(jaxpr)[0]
    if not inner.effects:
        return jaxpr
    equations = [x for x in map(_without_callbacks, inner.eqns) if x is not None]
    left = frozenset().union(*(equation.effects for equation in equations))
    quiet = inner.replace(eqns=equations, effects=inner.effects if left else left)
    return quiet if inner is jaxpr else jaxpr.replace(jaxpr=quiet)


def _without_callbacks(equation: Any) -> Any:
    name = equation.primitive.name
    if not equation.outvars and name in ("debug_callback", "debug_print", "io_callback"):
        return None
    held: list[Any] = []

    def silenced(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(silenced, param))
        if is_jaxpr(param):
            held.append(param := _silenced(param))
        return param

    params = {key: silenced(param) for key, param in equation.params.items()}
    is_quiet = equation.effects and held and not any(jaxpr.effects for jaxpr in held)
    return equation.replace(params=params, effects=frozenset()) if is_quiet else equation
