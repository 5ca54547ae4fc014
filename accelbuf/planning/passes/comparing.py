"""Makes sure that both sides of a comparison see the same bits of any value that they share.

A value that is computed again, in tiles of another shape, can differ in its last bit. An element
that was picked from the first copy then no longer equals itself in the second, and may beat itself.
So such a value is marked to be computed only once. The gradient of every maximum makes such a
comparison, and is rewritten instead, so that it does not rule out recomputation.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import is_float
from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.patterns import Producers, behind, made_by, named
from accelbuf.planning.ir.primitives import CONTROL, COPIES, ELEMENTWISE, LIGHT
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs

Sides = tuple[Value, Value]

_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne", "eq_to", "le_to", "lt_to"})
_RANKINGS = frozenset({"argmax", "argmin", "sort", "top_k"})
_EXTREMES: dict[str, Any] = {
    "reduce_max": (jnp.max, jnp.argmax),
    "reduce_min": (jnp.min, jnp.argmin),
}
_KEEPS_SIGN = frozenset({"abs", "convert_element_type", "div", "max", "min", "mul", "neg"})
_KEEPS_BITS = COPIES | {"abs", "clamp", "convert_element_type", "max", "min", "neg", "select_n"}
_FARTHEST = 12  # most operations searched back from a comparison for a value that both sides share

_TOLERANT = Rewrites()  # rewrites of comparisons that stay right if the operand is recomputed


def with_comparisons_guarded(graph: Graph, costs: Costs) -> Graph:
    producer, found = graph.producers(), _TOLERANT.found(graph, costs)
    forks = [
        value
        for op in graph.ops
        for sides in (() if op in found else _compared(op, producer))
        for value in _forks(*sides, producer)
    ]
    while forks:
        if (maker := producer.get(forks.pop())) is None:
            continue
        if maker.remat:  # rematerialising is bit-exact, so guard the operands instead
            forks += maker.inputs
        elif not maker.runs_once:
            found[maker] = [replace(maker, runs_once=True)]
    return graph.rewritten(found.get) if found else graph


def _compared(op: Op, producer: Producers) -> Iterator[Sides]:
    """The pairs of floats that the operation compares."""
    operands = [v for v in op.inputs if not v.opaque and is_float(v.dtype) and v.literal is None]
    if not operands:
        return
    if op.name in CONTROL:
        yield from _compared_inside(op)
    elif op.name in _RANKINGS:
        joined = _behind(operands[0], LIGHT, producer)
        if joined and joined.name == "concatenate":
            yield from itertools.pairwise(joined.inputs)
    elif op.name in _COMPARISONS or op.name == "sign":
        if len(operands) == 2:
            yield operands[0], operands[1]
        # `a - b > 0` compares `a` with `b`.
        difference = _behind(operands[0], _KEEPS_SIGN, producer) if len(operands) == 1 else None
        is_to_zero = all(v.literal is None or not np.any(v.literal) for v in op.inputs)
        if difference and difference.name == "sub" and is_to_zero:
            yield difference.inputs[0], difference.inputs[1]


def _compared_inside(op: Op) -> Iterator[Sides]:
    """The pairs of a loop's or a branch's operands that are compared inside its body."""
    for at, graph in enumerate(map(without_calls, graphs_in(op))):
        operands = op.inputs[len(op.inputs) - len(graph.inputs) :]
        if op.name == "while" and not at:  # the predicate's constants precede the body's
            count = op.params["cond_nconsts"]
            operands = op.inputs[:count] + operands[count:]
        outer, producer = dict(zip(graph.inputs, operands, strict=True)), graph.producers()
        for sides in (sides for each in graph.ops for sides in _compared(each, producer)):
            left, right = (_origins(side, producer).keys() for side in sides)
            if left.isdisjoint(right):  # otherwise both sides stem from one value inside the body
                own = ([v for v in side if v in outer] for side in (left, right))
                yield from ((outer[a], outer[b]) for a, b in itertools.product(*own))


def _behind(value: Value, passed: Collection[str], producer: Producers) -> Op | None:
    return producer.get(behind(value, passed, producer))


def _forks(left: Value, right: Value, producer: Producers) -> list[Value]:
    """The nearest common ancestors of two compared values whose elements may meet themselves."""
    common = _origins(left, producer).keys() & _origins(right, producer).keys()
    if left is right or not common:
        return []
    first, second = (_origins(side, producer, common) for side in (left, right))

    def may_tie(passed: frozenset[str]) -> bool:
        """Whether an element can still equal itself after the operations named in `passed`."""
        return passed <= _KEEPS_BITS or not passed <= ELEMENTWISE

    return [v for v in first if v in common and v in second and may_tie(first[v] | second[v])]


def _origins(
    value: Value, producer: Producers, ends: Collection[Value] = ()
) -> dict[Value, frozenset[str]]:
    """The floats whose elements `value` may have been picked from, and the operations between."""
    found, latest = {value: frozenset[str]()}, [value]
    for _ in range(_FARTHEST):
        makers = [(producer[v], found[v]) for v in latest if v in producer and v not in ends]
        latest = []
        for op, passed in makers:
            for operand in _picked_from(op, producer):
                latest += [] if operand in found else [operand]
                found[operand] = found.get(operand, passed) | passed | {op.name}
    return found


def _picked_from(op: Op, producer: Producers) -> list[Value]:
    """The float operands that `op` might copy an element from: all but those it clearly mixes."""
    operands = [v for v in op.inputs if not v.opaque and is_float(v.dtype) and v.literal is None]
    if op.name in ("dot_general", "conv_general_dilated"):  # the other operand may be one-hot
        return [value for value in operands if value.type.size > op.outputs[0].type.size]
    if op.name == "reduce_sum" and operands:
        terms = _behind(operands[0], LIGHT - {"select_n"}, producer)
        is_weighted = terms and terms.name == "mul" and terms.inputs[0] is not terms.inputs[1]
        is_masked = is_weighted or (terms and terms.name in ("select_n", "gather", "sort", "top_k"))
        return operands if is_masked or operands[0].type.size == op.outputs[0].type.size else []
    return operands


def _is_made_again(match: Match) -> bool:
    """Whether the compared value `x` is a float intermediate large enough to be recomputed."""
    x, around = match.values["x"], match.around
    return x in around.producer and is_float(x.dtype) and x.nbytes > around.costs.negligible


_PICKED = made_by(("max", "min"), named("x"), named("rival"), label="picked", commutes=True)


@_TOLERANT.of(made_by("eq", named("x"), _PICKED, commutes=True))
def _beats_its_rival(match: Match) -> list[Op] | None:
    """Rewrites `x == maximum(x, y)` as `x >= y`, and likewise for `minimum`."""
    name = "ge" if match.maker("picked").name == "max" else "le"
    inputs = match.values["x"], match.values["rival"]
    comparison = replace(match.op, name=name, primitive=getattr(lax, f"{name}_p"), inputs=inputs)
    return [comparison] if _is_made_again(match) else None


_EXTREME = made_by(_EXTREMES, named("x"), label="extreme", through={"broadcast_in_dim", "reshape"})


@_TOLERANT.of(made_by("eq", named("x"), _EXTREME, commutes=True))
def _is_the_extreme(match: Match) -> list[Op] | None:
    """Rewrites `x == x.max()` or `x.min()` to hold at the extreme even if `x` is recomputed."""
    op, x, pick = match.op, match.values["x"], match.maker("extreme")
    other, axes = op.inputs[op.inputs[0] is x], sorted(map(int, pick.params["axes"]))
    level = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_level = other.shape == level or (not other.shape and len(axes) == len(x.shape))
    if not (is_level and _is_made_again(match)):
        return None
    equal, also = op.outputs[0].fresh(), functools.partial(_or_at_extreme, pick.name, axes)
    return [replace(op, outputs=(equal,)), *spliced(also, [equal, x, other], op.outputs, op)]


def _or_at_extreme(name: str, axes: Sequence[int], equal: Any, x: Any, extreme: Any) -> list[Any]:
    """Sets the mask `equal` at the argmax or argmin of `x` too, unless the extreme is NaN."""
    (reduce, locate), found = _EXTREMES[name], ~jnp.isnan(extreme)
    for axis in reversed(axes):
        at = lax.broadcasted_iota(
            np.int32, [x.shape[axis] if a == axis else 1 for a in range(x.ndim)], axis
        )
        found, x = found & (at == locate(x, axis, keepdims=True)), reduce(x, axis, keepdims=True)
    return [equal | found]
