"""Runs `lax.ragged_dot` and its gradients by groups. An empty group's matrix is never read."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.folds import accumulator

_LEAST_TILE = 64  # the least rows worth a tile, since a product of fewer takes about as long


@decomposition(
    "ragged_dot_general",
    params="""ragged_dot_dimension_numbers precision preferred_element_type group_offset
    out_sharding""",
)
def _ragged(op: Op, costs: Costs) -> Function | None:
    numbers, (left, right, sizes) = op.params["ragged_dot_dimension_numbers"], op.inputs[:3]
    (own, theirs), (batch, _) = numbers.dot_dimension_numbers
    is_usual = len(left.shape) == 2 and len(sizes.shape) == 1 and len(own) == 1 and not batch
    is_usual = is_usual and tuple(numbers.lhs_ragged_dimensions) == (0,) and len(op.inputs) == 3
    values = op.inputs + op.outputs
    if (
        not is_usual
        or op.params["group_offset"] is not None
        or not all(v.type.size for v in values)
    ):
        return None
    widest = max(*left.shape[1:], *right.shape[1:]) * accumulator(left.dtype).itemsize
    usual = max(left.shape[0] // sizes.shape[0], _LEAST_TILE)
    tile = max(min(usual, left.shape[0], costs.large // 2 // widest), 1)
    if own[0] == 0:
        return functools.partial(_for_each_group, op, tile) if theirs[0] == 0 else None
    is_grouped = len(right.shape) == 3 and tuple(numbers.rhs_group_dimensions) == (0,)
    return functools.partial(_by_groups, op, tile, theirs[0] - 1) if is_grouped else None


def _bounds(sizes: Any, rows: int) -> tuple[Any, Any]:
    ends = jnp.cumsum(sizes.astype(np.int32))
    return (ends - sizes.astype(np.int32)).clip(0, rows), ends.clip(0, rows)


def _over_tiles(
    rows: int, tile: int, start: Any, end: Any, work: Callable[[Any, Any, Any], Any], state: Any
) -> Any:
    """Folds `work(state, first row, mask of new rows)` over tiles of rows `start` to `end`."""

    def iteration(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        at, first = carry[0], jnp.minimum(carry[0], rows - tile)
        row = first + lax.iota(np.int32, tile)[:, None]
        return at + tile, work(carry[1], first, (row >= at) & (row < end))

    return lax.while_loop(lambda carry: carry[0] < end, iteration, (start, state))[1]


def _product(op: Op, left: Any, right: Any, axes: tuple[int, int], dtype: Any) -> Any:
    numbers = ((axes[0],), (axes[1],)), ((), ())
    return lax.dot_general(left, right, numbers, op.params["precision"], dtype)


def _by_groups(op: Op, tile: int, axis: int, x: Any, matrices: Any, sizes: Any) -> list[Any]:
    """Multiplies each group of rows by its own matrix. Rows after the last group are zero."""
    (result,), (starts, ends) = op.outputs, _bounds(sizes, len(x))
    order, count = jnp.argsort(ends <= starts, stable=True), (ends > starts).sum()
    rows = functools.partial(lax.dynamic_slice_in_dim, slice_size=tile)

    def iteration(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        group = order[carry[0]]
        matrix = lax.dynamic_index_in_dim(matrices, group, keepdims=False)

        def work(out: Any, first: Any, inside: Any) -> Any:
            made = _product(op, rows(x, first), matrix, (1, axis), result.dtype)
            return lax.dynamic_update_slice_in_dim(
                out, jnp.where(inside, made, rows(out, first)), first, 0
            )

        return carry[0] + 1, _over_tiles(len(x), tile, starts[group], ends[group], work, carry[1])

    start = np.int32(0), jnp.zeros(result.shape, result.dtype)
    return [lax.while_loop(lambda carry: carry[0] < count, iteration, start)[1]]


def _for_each_group(op: Op, tile: int, x: Any, y: Any, sizes: Any) -> list[Any]:
    """Computes `x.T @ y` over each group's rows, which is the gradient of the groups' matrices."""
    (result,), wide = op.outputs, accumulator(op.outputs[0].dtype)

    def work(total: Any, first: Any, inside: Any) -> Any:
        parts = (lax.dynamic_slice_in_dim(each, first, tile) for each in (x, y))
        left, right = (jnp.where(inside, part, jnp.zeros_like(part)) for part in parts)
        return total + _product(op, left, right, (0, 0), wide)

    def one(bounds: tuple[Any, Any]) -> Any:
        zeros = jnp.zeros(result.shape[1:], wide)
        return _over_tiles(len(x), tile, *bounds, work, zeros).astype(result.dtype)

    return [lax.map(one, _bounds(sizes, len(x)))]
