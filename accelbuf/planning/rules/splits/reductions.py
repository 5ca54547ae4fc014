"""Tilings of reductions, cumulative operations and `top_k`."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.folds import (
    Arrays,
    accumulator,
    added,
    reducing,
    summing,
    unless_first,
    zeros_for,
)
from accelbuf.planning.rules.splits.shapes import remaining
from accelbuf.planning.rules.tilings import Fold, Tile, Tiling, rule, tiling, untouched

_LONG_SUM = 256  # sums of fewer terms gain too little from compensation, which doubles the state
_COMBINE: dict[str, Any] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "logsumexp": jnp.logaddexp,
}


def _working_dtype(op: Op) -> Any:
    dtype = op.inputs[0].dtype
    return dtype if op.name.endswith(("max", "min")) else accumulator(dtype)


@rule(
    *(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")),
    params="axes out_sharding",
)
def _reduction(op: Op) -> Iterator[Tiling]:
    (result,), dtype = op.outputs, _working_dtype(op)
    combine = _COMBINE[op.name.removeprefix("reduce_")]

    def partial(tile: Tile) -> Arrays:
        return tile.bind(tile.operands[0].astype(dtype))

    fold = reducing(
        [(result, dtype)],
        partial,
        lambda old, new: [combine(old[0], new[0])],
        lambda state: [state[0].astype(result.dtype)],
    )
    if op.name == "reduce_sum":
        is_long = op.inputs[0].type.size >= _LONG_SUM * result.type.size
        fold = summing(op, dtype, partial, exactly=is_long)
    yield from remaining(op, op.params["axes"])
    yield from (tiling(op, [axis], None, fold=fold) for axis in op.params["axes"])


@rule("reduce", params="computation jaxpr dimensions")
def _any_reduction(op: Op) -> Iterator[Tiling]:
    """Tiles only the axes that are not reduced, since the initial value may not be neutral."""
    return remaining(op, op.params["dimensions"], len(op.outputs))


@rule("argmax", "argmin", params="axes index_dtype")
def _position_of_extreme(op: Op) -> Iterator[Tiling]:
    """Tiles `argmax` or `argmin`, carrying the best value and its index from tile to tile."""
    (result,), (axis,) = op.outputs, op.params["axes"]
    extreme, beats = (jnp.max, jnp.greater) if op.name == "argmax" else (jnp.min, jnp.less)

    def partial(tile: Tile) -> Arrays:
        (index,) = tile.bind()
        start = jnp.asarray(tile.start, "int32").astype(index.dtype)
        return [index + start, extreme(tile.operands[0], axis)]

    def combine(old: Arrays, new: Arrays) -> Arrays:
        # As in NumPy: the first of equal values wins, and so does the first NaN.
        better = beats(new[1], old[1]) | (jnp.isnan(new[1]) & ~jnp.isnan(old[1]))
        return [jnp.where(better, b, a) for a, b in zip(old, new, strict=True)]

    state = [(result, result.dtype), (result, op.inputs[0].dtype)]
    fold = reducing(state, partial, combine, lambda state: state[:1])
    yield from remaining(op, axis)
    yield tiling(op, [axis], None, fold=fold, order=1, counts=True)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", params="axis reverse")
def _cumulative(op: Op) -> Iterator[Tiling]:
    """Tiles a cumulative operation. Each tile starts from the previous tile's last element."""
    (result,), dtype = op.outputs, _working_dtype(op)
    axis, reverse = int(op.params["axis"]), op.params["reverse"]
    combine = _COMBINE[op.name.removeprefix("cum")]

    is_long = op.name == "cumsum" and result.shape[axis] >= _LONG_SUM
    is_exact = is_long and jnp.issubdtype(dtype, np.inexact)

    def merge(tile: Tile, state: list[Any]) -> tuple[Arrays, Arrays]:
        (own,), last = tile.bind(tile.operands[0].astype(dtype)), 0 if reverse else tile.size - 1
        if is_exact:
            total = state[0] + (state[1] + own)
            return added(state, lax.index_in_dim(own, last, axis)), [total.astype(result.dtype)]
        (total,) = unless_first(tile, [combine(state[0], own)], [own])
        return [lax.index_in_dim(total, last, axis)], [total.astype(result.dtype)]

    def start() -> Arrays:
        edge = result.type.resized(axis, 1)
        return [jaxprs.zeros(edge, dtype) for _ in range(1 + is_exact)]

    yield from untouched(op, [axis])
    yield tiling(
        op, [axis], axis, fold=Fold(start, merge, lambda _: []), order=-1 if reverse else 1
    )


@rule("top_k", params="k axis is_stable")
def _top_k(op: Op) -> Iterator[Tiling]:
    """Tiles `top_k` by merging each tile into the best so far, which come first and so win ties."""
    k, axis = int(op.params["k"]), int(op.params.get("axis", len(op.inputs[0].shape) - 1))

    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        values, indices = tile.bind(k=min(k, tile.size))
        own = [values, indices + tile.start]
        values, indices = (lax.concatenate(pair, axis) for pair in zip(old, own, strict=True))
        best, chosen = tile.bind(values)
        merged = [best, jnp.take_along_axis(indices, chosen, axis, mode="promise_in_bounds")]
        return (merged if tile.size < k else unless_first(tile, merged, own)), []

    fold = Fold(zeros_for(op), merge)
    yield from untouched(op, [axis])
    if k:
        yield tiling(op, [axis], None, fold=fold, order=1, counts=True, least=k)
