"""Keeps a gradient sparse: `table - rate * zeros.at[ids].add(g)` updates only those rows.

The updates of a repeated row are summed first, as in the dense gradient. Added to the table one by
one, small ones would each be rounded away. A rate that is not finite would make NaNs of the dense
gradient's zeros, so the other rows get those too.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import is_float
from accelbuf.layout.element import Element
from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value
from accelbuf.planning.ir.primitives import ELEMENTWISE, NAN_IF
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.updates import Update, nan_if, update_of
from accelbuf.tensor_type import tensor_type

_SUMS = ("add", "add_any", "sub")


class _Sparse(NamedTuple):
    """An array that is zero except for distinct `rows` at `places`. Negative places are unused."""

    axes: tuple[int, ...]  # the axes of the dense array that `places` indexes
    places: Value
    rows: Value
    factors: tuple[Value, ...] = ()  # scalars that may have turned the zeros into NaNs
    divisors: tuple[Value, ...] = ()


def with_sparse_sums(graph: Graph, costs: Costs) -> Graph:
    if not any(op.name == "scatter-add" for op in graph.ops):
        return graph
    follower = _Follower(costs)
    ops = [new for op in graph.ops for new in follower.follow(op)]
    return Graph(graph.inputs, ops, graph.outputs).pruned() if follower.is_used else graph


def filling(graph: Graph, costs: Costs) -> Iterator[Op]:
    """The operations that make a large sparse gradient dense, so that every row is updated."""
    follower, changed = _Follower(costs), set[Value]()
    for op in graph.ops:
        is_added = follower.follow(op)[-1] is not op
        if op.name in ELEMENTWISE and op.outputs[0] not in follower.sparse:
            is_filling = not is_added and any(value in follower.sparse for value in op.inputs)
            # A sparse update saves nothing if every row of its target has just been changed.
            is_filling |= is_added and not changed.isdisjoint(op.inputs)
            changed.update(() if is_added and not is_filling else op.outputs)
            yield from [op] * is_filling


class _Follower:
    def __init__(self, costs: Costs) -> None:
        self._costs, self._zeros = costs, set[Value]()
        self.sparse: dict[Value, _Sparse] = {}
        self.is_used = False

    def follow(self, op: Op) -> list[Op]:
        """The operations that replace `op`. A sparse value's dense form stays until pruned."""
        if op.name in ("broadcast_in_dim", IDENTITY) and self._is_zero(op.inputs[0]):
            self._zeros.update(op.outputs)
        elif op.name == "scatter-add" and (update := update_of(op)) is not None:
            return [*self._scattered(op, update), op]
        elif op.name in _SUMS and all(value.shape == op.outputs[0].shape for value in op.inputs):
            return self._summed(op)
        elif (at := self._scaled(op)) is not None:
            old = self.sparse[op.inputs[at]]
            rows = Value(op.outputs[0].type.shaped(old.rows.shape))
            self.sparse[op.outputs[0]] = _with_scale(old._replace(rows=rows), op, at)
            return [replace(op.reading({op.inputs[at]: old.rows}), outputs=(rows,)), op]
        return [op]

    def _is_zero(self, value: Value) -> bool:
        is_number = value.literal is not None and not value.shape and not value.type.element.is_key
        return value in self._zeros or (is_number and not value.opaque and bool(value.literal == 0))

    def _scaled(self, op: Op) -> int | None:
        """The position of the sparse operand, if the operation only scales or casts it."""
        if op.name not in ("convert_element_type", "div", "mul", "neg", IDENTITY):
            return None
        at = next((at for at, value in enumerate(op.inputs) if value in self.sparse), None)
        others = [value for position, value in enumerate(op.inputs) if position != at]
        if at is None or (op.name == "div" and at) or any(value.shape for value in others):
            return None
        return at if is_float(op.inputs[at].dtype) and is_float(op.outputs[0].dtype) else None

    def _scattered(self, op: Op, update: Update) -> list[Op]:
        (table, _, updates), axes = op.inputs, tuple(sorted(update.axes))
        earlier = self.sparse.get(table)
        is_sparse = table in self._zeros or (earlier is not None and earlier.axes == axes)
        if not (is_sparse and self._costs.is_part(updates.nbytes, table.nbytes)):
            return []
        shape = [size for axis, size in enumerate(update.window) if axis not in axes]
        if shape != [size for axis, size in enumerate(table.shape) if axis not in axes]:
            return []  # the scatter's windows are not whole rows
        count = updates.type.size // math.prod(shape)
        places = Value(table.type.counting((count, len(axes))))
        new = _Sparse(axes, places, Value(table.type.shaped((count, *shape))))
        ops = spliced(functools.partial(_as_rows, update), op.inputs[1:], [places, new.rows], op)
        return ops + self._merged([new] if earlier is None else [earlier, new], op)

    def _summed(self, op: Op) -> list[Op]:
        first, second = (self.sparse.get(value) for value in op.inputs)
        if first and second:
            is_alike = first.axes == second.axes and op.name != "sub"
            return [*self._merged([first, second], op), op] if is_alike else [op]
        dense, sparse = (op.inputs[0], second) if second else (op.inputs[1], first)
        if sparse is None or (first and op.name == "sub") or dense.type is not op.outputs[0].type:
            return [op]
        self.is_used = True
        add = functools.partial(_added, sparse.axes, op.name == "sub")
        scales = sparse.factors + sparse.divisors
        total = op.outputs[0].fresh() if scales else op.outputs[0]
        ops = spliced(add, [dense, sparse.places, sparse.rows], [total], op)
        if scales:
            flag = Value(tensor_type((), Element(np.dtype(bool)), op.base))
            ops += spliced(functools.partial(_makes_nan, len(sparse.factors)), scales, [flag], op)
            ops.append(Op(NAN_IF, (total, flag), op.outputs, source=op.source, function=nan_if))
        return ops

    def _merged(self, terms: Sequence[_Sparse], op: Op) -> list[Op]:
        """Makes the sum of `terms` the sparse form of the operation's result."""
        count = sum(term.places.shape[0] for term in terms)
        places, rows = (Value(value.type.resized(0, count)) for value in terms[0][1:3])
        factors = tuple(value for term in terms for value in term.factors)
        divisors = tuple(value for term in terms for value in term.divisors)
        self.sparse[op.outputs[0]] = _Sparse(terms[0].axes, places, rows, factors, divisors)
        return spliced(_distinct, [v for term in terms for v in term[1:3]], [places, rows], op)


def _with_scale(sparse: _Sparse, op: Op, at: int) -> _Sparse:
    """Notes the scalar by which `op` scales its operand `at`, unless that surely keeps zeros."""
    if op.name not in ("mul", "div"):
        return sparse
    scale = op.inputs[1 - at]
    least = jnp.finfo(scale.dtype).tiny  # XLA may treat a smaller number as zero
    if scale.literal is not None and least <= np.abs(np.asarray(scale.literal)) < np.inf:
        return sparse
    if op.name == "mul":
        return sparse._replace(factors=(*sparse.factors, scale))
    return sparse._replace(divisors=(*sparse.divisors, scale))


def _makes_nan(count: int, *scales: Any) -> list[Any]:
    """Whether zero becomes NaN, times the first `count` scalars or divided by the others."""
    flags = [~jnp.isfinite(x) for x in scales[:count]]
    flags += [jnp.isnan(x) | (x == 0) for x in scales[count:]]
    return [functools.reduce(jnp.logical_or, flags)]


def _as_rows(update: Update, *operands: Any) -> list[Any]:
    """A scatter's indices and updates as places and rows, with one row for each indexed place."""
    starts, windows = update.parts(*operands)
    axes = sorted(update.axes)
    starts = jnp.stack([starts[:, update.axes.index(axis)] for axis in axes], 1)
    offsets = np.array([*np.ndindex(*(update.window[axis] for axis in axes))], np.int32)
    places = jnp.where(starts[:, None] < 0, -1, starts[:, None] + offsets)
    rows = jnp.moveaxis(windows, [1 + axis for axis in axes], range(1, 1 + len(axes)))
    return [places.reshape(-1, len(axes)), rows.reshape(-1, *rows.shape[1 + len(axes) :])]


def _distinct(*terms: Any) -> list[Any]:
    """Merges alternating places and rows arrays, summing a repeated place's rows into its first."""
    places, rows = jnp.concatenate(terms[::2]), jnp.concatenate(terms[1::2])
    at = lax.iota(np.int32, len(places))
    *columns, order = lax.sort([*places.T, at], num_keys=places.shape[1])
    is_new = functools.reduce(jnp.logical_or, [x != jnp.roll(x, 1) for x in columns])
    firsts = jnp.zeros_like(at).at[order].set(order[lax.cummax(jnp.where(is_new, at, 0))])
    distinct = jnp.where((firsts == at)[:, None], places, -1)
    return [distinct, jnp.zeros_like(rows).at[firsts].add(rows)]


def _added(axes: tuple[int, ...], subtracts: bool, table: Any, places: Any, rows: Any) -> list[Any]:
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), axes, axes)
    return [lax.scatter_add(table, places, -rows if subtracts else rows, numbers, mode="drop")]
