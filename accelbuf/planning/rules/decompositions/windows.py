"""Decomposes gathers and pooling gradients whose windows overlap or straddle tiles."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.splits import RULES
from accelbuf.planning.rules.splits.indexing import MODES, Mode, as_int32
from accelbuf.planning.rules.tilings import changed, positions

_MOST_OFFSETS = 32  # the most elements in a pooling window, since each adds a few operations


@decomposition("gather", params=" ".join(RULES["gather"].params))
def _gather_by_element(op: Op, costs: Costs) -> Function | None:
    """Rewrites a gather of slices, such as a vmapped dynamic slice, to index single elements."""
    numbers, sizes, mode = (op.params[key] for key in ("dimension_numbers", "slice_sizes", "mode"))
    indexed, collapsed = numbers.start_index_map, numbers.collapsed_slice_dims
    shape = op.inputs[0].shape
    axis = min((axis for axis in indexed if 0 < sizes[axis] < shape[axis]), default=None)
    if axis is None or axis in collapsed or numbers.operand_batching_dims:
        return None
    if mode not in MODES or max(shape) > np.iinfo(np.int32).max:
        return None
    window, offsets = axis - sum(other < axis for other in collapsed), list(numbers.offset_dims)
    at = offsets.pop(window) - window  # where the new axis goes among the indices' batch axes
    params = {
        **op.params,
        "dimension_numbers": numbers._replace(
            offset_dims=tuple(offsets), collapsed_slice_dims=tuple(sorted((*collapsed, axis)))
        ),
        "slice_sizes": changed(sizes, axis, 1),
        "unique_indices": False,
        "indices_are_sorted": False,
    }

    def gather(table: Any, starts: Any) -> list[Any]:
        starts = lax.expand_dims(as_int32(jnp.asarray(starts)), [at])
        inside = jnp.clip(starts, 0, shape[axis] - sizes[axis])
        indices = inside + positions(0, sizes[axis], at, starts.ndim)
        if mode == Mode.FILL_OR_DROP:
            indices = jnp.where(inside == starts, indices, -1)
        return op.apply([table, jnp.where(np.equal(indexed, axis), indices, starts)], params)

    return gather


@decomposition(
    "select_and_scatter_add", params="select_prim window_dimensions window_strides padding"
)
def _pooling_gradient(op: Op, costs: Costs) -> Function | None:
    """Finds the offset that each pooling window chose, and sums one strided array per offset."""
    window, strides = op.params["window_dimensions"], op.params["window_strides"]
    select, (source, operand) = op.params["select_prim"], op.inputs
    if math.prod(window) > _MOST_OFFSETS or select.name not in ("ge", "le") or not source.type.size:
        return None
    offsets = np.array(list(itertools.product(*map(range, window))))
    span = (np.array(source.shape) - 1) * strides + 1
    low, high = np.array(op.params["padding"]).T

    def scatter(cotangents: Any, x: Any) -> list[Any]:
        never = np.array(-np.inf if select.name == "ge" else np.inf, x.dtype)
        x = _padded(x, never, low, high, 0 * low)
        best, *others = (lax.slice(x, o.tolist(), (o + span).tolist(), strides) for o in offsets)
        chosen = jnp.zeros(best.shape, np.int8)
        for number, other in enumerate(others, 1):
            stays = select.bind(best, other)
            best, chosen = jnp.where(stays, best, other), jnp.where(stays, chosen, number)
        total = zero = np.zeros((), x.dtype)
        for number, before in enumerate(offsets - low):
            own, after = jnp.where(chosen == number, cotangents, 0), operand.shape - span - before
            total = total + _padded(own, zero, before, after, np.subtract(strides, 1))
        return [total]

    return scatter if jnp.issubdtype(operand.dtype, jnp.floating) else None


def _padded(x: Any, fill: Any, *before_after_between: Any) -> Any:
    return lax.pad(x, fill, list(map(tuple, np.stack(before_after_between, 1).tolist())))
