"""Makes graphs: from jaxprs, and from plain JAX functions that stand in for an operation."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import Sharding

from accelbuf.compat import jaxprs
from accelbuf.layout.element import Element
from accelbuf.planning.ir.counting import most_iterations
from accelbuf.planning.ir.graph import MOST_ITERATIONS, ODDS, Graph, Op, Value, identity
from accelbuf.tensor_type import TensorType, spread, tensor_type

CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})

# Hide accelbuf's frames from JAX, so that an operation's source line is always the user's.
source_info_util.register_exclusion(f"{Path(__file__).parents[2]}{os.sep}")


def graph_of(jaxpr: Any, base: Sharding, types: Sequence[TensorType] | None = None) -> Graph:
    """The graph of a jaxpr, on the devices of `base`. Plain calls are inlined.

    If the jaxpr is not closed over its constants, they are the graph's first inputs.
    """
    inner, constants = jaxprs.open_jaxpr(jaxpr)
    variables = [*inner.constvars[len(constants) :], *inner.invars]
    inputs = [_value(variable.aval, base) for variable in variables]
    if types is not None:
        inputs = [replace(v, type=type) for v, type in zip(inputs, types, strict=True)]
    ops: list[Op] = []
    return Graph(inputs, ops, _flatten(jaxpr, inputs, ops, base, None))


def trace(function: Callable[..., Sequence[Any]], types: Sequence[TensorType], like: Op) -> Graph:
    """Traces a function into a graph, with the source line and JAX settings of `like`."""
    with like.traced():
        jaxpr = jax.make_jaxpr(function)(*(type.struct().update(sharding=None) for type in types))
    return graph_of(jaxpr, like.base, types)


def _flatten(
    jaxpr: Any, inputs: list[Value], ops: list[Op], base: Sharding, site: Any
) -> list[Value]:
    jaxpr, constants = jaxprs.open_jaxpr(jaxpr)
    known = dict(zip([*jaxpr.constvars[len(constants) :], *jaxpr.invars], inputs, strict=True))

    def constant(data: Any, aval: Any) -> Value:
        value = replace(_value(aval, base), literal=data)
        if not value.shape and not isinstance(data, jax.Array):
            return value
        ops.append(identity(value))  # unlike a literal, a result can be stored and sliced
        return ops[-1].outputs[0]

    def look_up(atom: Any) -> Value:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for variable, data in zip(jaxpr.constvars, constants, strict=False):
        known[variable] = constant(data, variable.aval)
    for equation in jaxpr.eqns:
        operands, params = list(map(look_up, equation.invars)), equation.params
        name, source = jaxprs.name_of(equation.primitive), site or equation.source_info
        if name in CALLS and not _constrains(params):
            inner = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
            # JAX caches its own functions' traces, with the first caller's lines, so use this line.
            origin = jaxprs.open_jaxpr(inner)[0].debug_info.func_src_info or ""
            results = _flatten(inner, operands, ops, base, source if "/jax/" in origin else site)
        elif (inner := jaxprs.expand(equation)) is not None:
            results = _flatten(inner, operands, ops, base, source)
        else:
            results = [_value(variable.aval, base) for variable in equation.outvars]
            described = equation.primitive, params, equation.ctx, source
            effectful = bool(equation.effects)
            ops.append(Op(name, tuple(operands), tuple(results), *described, effectful=effectful))
            if name == "while":
                ops[-1] = replace(ops[-1], iterations=_iterations(equation, ops, base))
            elif name == "cond" and (odds := _noted(equation, ODDS)):
                ops[-1] = replace(ops[-1], odds=tuple(map(float, odds.split("_"))))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(look_up, jaxpr.outvars))


def _iterations(equation: Any, ops: Sequence[Op], base: Sharding) -> int | None:
    """The bound on the trip count of the `while` that ends `ops`, if one is known.

    A bound recorded in the name scope comes first, as a pass may have hidden the counter's start.
    """
    if most := _noted(equation, MOST_ITERATIONS):
        return int(most)
    test, body = (graph_of(equation.params[name], base) for name in ("cond_jaxpr", "body_jaxpr"))
    return most_iterations(ops[-1], test, body, Graph((), ops, ()).producers())


def _noted(equation: Any, prefix: str) -> str:
    scope = str(equation.source_info.name_stack).rpartition("/")[2]
    return scope.removeprefix(prefix) if scope.startswith(prefix) else ""


def _constrains(params: Mapping[str, Any]) -> bool:
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return any(isinstance(sharding, Sharding) for sharding in shardings)


def _value(aval: Any, base: Sharding) -> Value:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return Value(tensor_type((), Element(np.dtype(bool)), base), opaque=str(aval))
    spec = aval.sharding.spec
    sharding = spread(base, spec) if any(spec) else base  # explicit mesh axes are part of the type
    return Value(tensor_type(aval.shape, Element.of(aval), sharding))
