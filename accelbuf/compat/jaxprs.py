"""How each version of JAX traces, and what it records."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax


def bind(primitive: Any, inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Applies a primitive with the parameters that an equation recorded for it."""
    found = primitive.get_bind_params(params)
    functions, keywords = found if isinstance(found, tuple) else ((), found)
    result = primitive.bind(*functions, *inputs, **keywords)
    return list(result) if primitive.multiple_results else [result]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Newer JAX has one class for open and closed jaxprs."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def expand(equation: Any) -> Any:
    """The jaxpr that a high-level equation stands for, or None for any other equation.

    Newer JAX records some functions, such as `jnp.ldexp`, as one equation, and opens it only when
    it compiles.
    """
    if equation.primitive.name != "call_hi_primitive" or equation.effects:
        return None
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    call: Any = jax.jit(lambda *inputs: bind(equation.primitive, inputs, equation.params))
    return call.trace(*avals[: len(equation.invars)]).lojax.jaxpr


def config_key() -> tuple[Any, Any]:
    """The settings that change what a function traces to, and that users change as they work."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision


def is_transforming() -> bool:
    """Whether the caller was reached from the argument checks of `jax.grad` or `jax.vmap`."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jax."):
        if frame.f_code.co_name in ("value_and_grad_f", "vmap_f"):
            return True
        frame = frame.f_back
    return False
