"""Rewrites a gather whose indices are a range as a slice, and such a scatter as a slice update.

Indices that wrap round or reach outside make a few ranges. In `x[arange(n), labels]` only one
index is a range, and its axis becomes a batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.folding import Array
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.ir.patterns import made_by
from accelbuf.planning.passes.canonical.accesses import Access, access_of
from accelbuf.planning.passes.canonical.runs import MOST_RUNS, OUTSIDE, Run, runs_of, taken, updated
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.splits.indexing import SCATTERS
from accelbuf.planning.rules.tilings import changed

RANGES = Rewrites()

_COMBINE: dict[str, Any] = {
    f"scatter-{name}": getattr(lax, name) for name in ("add", "sub", "mul", "min", "max")
}


class _Grid(NamedTuple):
    """Constant indices that select along each axis independently, as those of `np.ix_` do."""

    runs: dict[int, list[Run]]
    repeats: dict[int, int]  # for each axis, how often each index repeats, as in upsampling
    axes: list[int]  # the selection's axes that are longer than 1, in the indexed array's order


@RANGES.of(made_by("gather"))
def _slices(match: Match) -> list[Op] | None:
    op, (result,) = match.op, match.op.outputs
    if result.type.nbytes <= match.around.costs.negligible or (grid := _grid(match)) is None:
        return None

    def pick(x: Any) -> list[Any]:
        for axis, runs in grid.runs.items():
            x = taken(x, runs, axis, op.params["fill_value"])
            x = jnp.repeat(x, grid.repeats[axis], axis) if axis in grid.repeats else x
        x = x.reshape([result.shape[axis] for axis in grid.axes]).transpose(np.argsort(grid.axes))
        return [lax.broadcast_in_dim(x, result.shape, sorted(grid.axes))]

    return spliced(pick, op.inputs[:1], op.outputs, op)


@RANGES.of(made_by(SCATTERS))
def _updates(match: Match) -> list[Op] | None:
    op, (table, indices, new) = match.op, match.op.inputs
    is_setting = op.name == "scatter" and op.params["update_jaxpr"] is None
    if not (is_setting or (op.name in _COMBINE and table.dtype != bool)):
        return None
    is_few = new.type.nbytes <= match.around.costs.negligible or math.prod(indices.shape[:-1]) == 1
    if is_few or (grid := _grid(match)) is None:
        return None
    repeats = math.prod(new.shape[axis] for axis in grid.axes) != new.type.size
    repeats |= any(not r.step and r.start != OUTSIDE for each in grid.runs.values() for r in each)
    if repeats or grid.repeats or math.prod(map(len, grid.runs.values())) > MOST_RUNS:
        return None

    def update(x: Any, new: Any) -> list[Any]:
        order = [*grid.axes, *(axis for axis in range(new.ndim) if axis not in grid.axes)]
        shape = [sum(run.length for run in runs) for runs in grid.runs.values()]
        return [updated(x, grid.runs, new.transpose(order).reshape(shape), _COMBINE.get(op.name))]

    return spliced(update, [table, new], op.outputs, op)


@RANGES.of(made_by(("gather", *SCATTERS)))
def _batch(match: Match) -> list[Op] | None:
    op, table = match.op, match.op.inputs[0]
    access = access_of(op) if table.nbytes > match.around.costs.large else None
    if access is None or len(access.indexed) < 2:
        return None
    windows, gone, indexed, table_batch, index_batch = numbers = op.params["dimension_numbers"]
    for at, axis in ((at, axis) for at, axis in enumerate(access.indexed) if axis in gone):
        starts = access.starts(axis, match.around.constants)
        along = [] if starts is None else _varying(starts)
        if starts is None or len(along) != 1 or along[0] in index_batch:
            continue
        if np.array_equal(starts.reshape(-1), np.arange(table.shape[axis])):
            pairs = sorted([*zip(table_batch, index_batch, strict=True), (axis, along[0])])
            others = (tuple(a for a in axes if a != axis) for axes in (gone, indexed))
            numbers = type(numbers)(windows, *others, *zip(*pairs, strict=True))
            params = {**op.params, "dimension_numbers": numbers, "indices_are_sorted": False}
            return spliced(_without_column(op, at, params), op.inputs, op.outputs, op)
    return None


def _without_column(op: Op, at: int, params: dict[str, Any]) -> Any:
    def run(table: Any, indices: Any, *updates: Any) -> list[Any]:
        others = jnp.concatenate([indices[..., :at], indices[..., at + 1 :]], -1)
        return op.apply([table, others, *updates], params)

    return run


def _grid(match: Match) -> _Grid | None:
    op = match.op
    if (access := access_of(op)) is None or (starts := _starts(access, match)) is None:
        return None
    windows, gone, _, table_batch, _ = op.params["dimension_numbers"]
    picked = (op.outputs[0] if op.name == "gather" else op.inputs[2]).shape
    batch = [axis for axis in range(len(picked)) if axis not in windows]
    kept = (axis for axis in range(len(access.window)) if axis not in (*gone, *table_batch))
    window_axis = dict(zip(kept, map(int, windows), strict=True))
    grid = _Grid({}, {}, [])
    for axis, size in enumerate(access.window):
        own = starts.get(axis, np.zeros(1, int))
        if own.size == 1:
            runs: list[Run] | None = [Run(0, own.item(), 1, size)]
            grid.axes.extend([window_axis[axis]] if size > 1 else [])
        else:
            flat = own.reshape(-1)
            times = int(np.argmax(flat != flat[0]))
            if times > 1 and np.array_equal(flat, flat[::times].repeat(times)):
                flat, grid.repeats[axis] = flat[::times], times
            runs = runs_of(flat) if size == 1 else None
            grid.axes.extend(batch[at] for at in _varying(own))
        if runs is None:
            return None
        grid.runs[axis] = runs
    return grid if len(set(grid.axes)) == len(grid.axes) else None


def _starts(access: Access, match: Match) -> dict[int, Array] | None:
    starts = {}
    for axis in access.indexed:
        if (found := access.starts(axis, match.around.constants)) is None:
            return None
        starts[axis] = found
    *_, table_batch, index_batch = access.op.params["dimension_numbers"]
    shape: Sequence[int] = access.op.inputs[1].shape
    for axis, along in zip(table_batch, index_batch, strict=True):
        starts[axis] = np.arange(shape[along]).reshape(changed([1] * len(shape), along + 1, -1))
    return starts


def _varying(starts: Array) -> list[int]:
    """The axes of a gather's or scatter's indices along which the window's start varies."""
    return [axis for axis, size in enumerate(starts.shape[1:]) if size > 1]
