"""Guards comparisons of a value with one of its own elements, such as `x == x.max()`.

A value that is computed again, in pieces of another shape, can differ in its last bit. The element
that was picked from the first copy then no longer equals itself in the second. The gradient of
every maximum makes such a comparison.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import is_float
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs

_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_EXTREMES: dict[str, Any] = {
    "reduce_max": (jnp.max, jnp.argmax),
    "reduce_min": (jnp.min, jnp.argmin),
}
_PICKS = frozenset({*_EXTREMES, "cummax", "cummin", "sort", "top_k"})
_KEEPING = frozenset({"broadcast_in_dim", "reshape"})
_FARTHEST = 8  # operations between a pick and its use


def with_comparisons_guarded(graph: Graph, costs: Costs) -> Graph:
    producer, found = graph.producers(), dict[Op, list[Op]]()
    for op in (op for op in graph.ops if op.name in _COMPARISONS):
        for x, other in (op.inputs, op.inputs[::-1]):
            is_remade = x in producer and is_float(x.dtype) and x.nbytes > costs.negligible
            if is_remade and (path := _path(other, x, producer, _FARTHEST)):
                found[op] = _guarded(op, x, other, path)
    return graph.rewritten(found.get) if found else graph


def _path(value: Value, x: Value, producer: Mapping[Value, Op], most: int) -> list[Op]:
    """The operations that lead to `value` from a pick among the elements of `x`, if any do."""
    if (op := producer.get(value)) is None or not most:
        return []
    if op.name in _PICKS and x in op.inputs:
        return [op]
    paths = (_path(operand, x, producer, most - 1) for operand in op.inputs if operand is not x)
    return next(([*path, op] for path in paths if path), [])


def _guarded(op: Op, x: Value, other: Value, path: Sequence[Op]) -> list[Op]:
    """An extreme is also found by its position. Otherwise `x` is not to be computed again."""
    pick, *rest = path
    is_extreme = pick.name in _EXTREMES and all(each.name in _KEEPING for each in rest)
    axes = sorted(map(int, pick.params["axes"])) if is_extreme else []
    level = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_lined_up = other.shape == level or (not other.shape and len(axes) == len(x.shape))
    if not (op.name == "eq" and is_extreme and is_lined_up):
        return [replace(op, needs_same_bits=True)]
    equal, also = op.outputs[0].fresh(), functools.partial(_or_at_extreme, pick.name, axes)
    return [replace(op, outputs=(equal,)), *spliced(also, [equal, x, other], op.outputs, op)]


def _or_at_extreme(name: str, axes: Sequence[int], equal: Any, x: Any, extreme: Any) -> list[Any]:
    (reduce, locate), found = _EXTREMES[name], ~jnp.isnan(extreme)
    for axis in reversed(axes):
        at = lax.broadcasted_iota(
            np.int32, [x.shape[axis] if a == axis else 1 for a in range(x.ndim)], axis
        )
        found, x = found & (at == locate(x, axis, keepdims=True)), reduce(x, axis, keepdims=True)
    return [equal | found]
