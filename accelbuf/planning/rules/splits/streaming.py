"""One-pass forms of softmax sums and variance, which normally need a maximum or a mean first.

`passes/streaming.py` finds where they apply. Each also returns the maximum or mean that it used, so
that tiles can be merged, and so that the result can be shifted to any other reference.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.folds import Arrays, accumulator, added, reducing, unless_first
from accelbuf.planning.rules.splits.products import free_axes
from accelbuf.planning.rules.splits.shapes import remaining
from accelbuf.planning.rules.tilings import Fold, Tile, Tiling, rule, tiling


def finite(peak: Any) -> Any:
    """The shift to subtract before `exp`: the maximum, or 0 where that would give `inf - inf`."""
    return jnp.where(jnp.isfinite(peak), peak, 0)


def rescaling(peak: Any, wanted: Any) -> Any:
    """The factor that turns sums of `exp(x - finite(peak))` into sums of `exp(x - wanted)`."""
    return jnp.where(jnp.isneginf(peak) & ~jnp.isneginf(wanted), 0, jnp.exp(finite(peak) - wanted))


def _exponentials(x: Any, axes: Sequence[int]) -> tuple[Any, Any]:
    x = x.astype(accumulator(x.dtype))
    peak = jnp.max(x, axes)
    return peak, jnp.exp(x - lax.expand_dims(finite(peak), axes))


def shifted_sum(x: Any, *, axes: Sequence[int]) -> list[Any]:
    peak, weights = _exponentials(x, axes)
    return [peak, weights.sum(axes)]


def shifted_dot(x: Any, values: Any, **params: Any) -> list[Any]:
    """The maximum, the sum of exponentials, and `softmax(x) @ values`, which cannot overflow."""
    (axes, _), _ = params["dimension_numbers"]
    peak, weights = _exponentials(x, axes)
    total = weights.sum(axes)
    shares = (weights / lax.expand_dims(_divisor(total), axes)).astype(values.dtype)
    mean = lax.dot_general(shares, values, preferred_element_type=total.dtype, **params)
    return [peak, total, mean]


def _divisor(total: Any) -> Any:
    return jnp.where(total == 0, 1, total)  # the total is 0 where every weight is masked


def centred_squares(x: Any, *, axes: Sequence[int]) -> list[Any]:
    """The mean, as a rounded part and a remainder, and the sum of squared deviations from it.

    The mean is in two parts because its rounding error may be large compared with the spread.
    """
    # Round the mean explicitly, or XLA would subtract the unrounded one with a fused multiply-add.
    form = jnp.finfo(x.dtype)
    pivot = lax.reduce_precision(x.mean(axes), form.nexp, form.nmant - 1)
    deviations = x - lax.expand_dims(pivot, axes)
    rest = deviations.mean(axes)
    return [pivot, rest, jnp.square(deviations - lax.expand_dims(rest, axes)).sum(axes)]


def beside_product(peak: Any, numbers: Any, rank: int) -> Any:
    """Aligns a statistic on the left operand's uncontracted axes to broadcast with the product."""
    (contracted, _), (batch, _) = numbers
    kept = [axis for axis in range(peak.ndim + len(contracted)) if axis not in contracted]
    order = [kept.index(axis) for axis in (*batch, *(a for a in kept if a not in batch))]
    return lax.expand_dims(lax.transpose(peak, order), range(peak.ndim, rank))


def _common_peak(old: Arrays, new: Arrays) -> tuple[Any, Any, Any]:
    """The greater of two tiles' maxima, and the factors that rescale each tile's sums to it."""
    peak = jnp.maximum(old[0], new[0])
    # Beside a maximum of +inf, whose shift is 0, a factor could otherwise overflow.
    before, after = (jnp.minimum(rescaling(x[0], finite(peak)), 1) for x in (old, new))
    return peak, before, after


def _with_remainder(op: Op) -> Callable[[], Arrays]:
    """Makes a fold's initial state: zeros for each result, and for the last's rounding error."""
    return lambda: [jaxprs.zeros(value) for value in (*op.outputs, op.outputs[-1])]


@rule("shifted_sum", params="axes")
def _sum(op: Op) -> Iterator[Tiling]:
    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        new = tile.bind()
        peak, before, after = _common_peak(old, new)
        total = added([old[1] * before, old[2] * before], new[1] * after)
        return unless_first(tile, [peak, *total], [*new, old[2]]), []

    fold = Fold(_with_remainder(op), merge, lambda state: [state[0], state[1] + state[2]])
    yield from remaining(op, op.params["axes"])
    yield from (tiling(op, [axis], None, fold=fold) for axis in op.params["axes"])


@rule("shifted_dot", params="dimension_numbers precision")
def _dot(op: Op) -> Iterator[Tiling]:
    numbers, rank = op.params["dimension_numbers"], len(op.outputs[2].shape)

    def combine(old: Arrays, new: Arrays) -> Arrays:
        peak, before, after = _common_peak(old, new)
        totals = old[1] * before, new[1] * after
        shares = [beside_product(x / _divisor(sum(totals)), numbers, rank) for x in totals]
        return [peak, sum(totals), old[2] * shares[0] + new[2] * shares[1]]

    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in numbers[0][0]]
    for axis, (left, right) in enumerate(free_axes(op)):
        if left is not None:
            yield tiling(op, [left, right], [kept.index(left), kept.index(left), axis])
    fold = reducing([(value, value.dtype) for value in op.outputs], Tile.bind, combine)
    yield from (tiling(op, pair, None, fold=fold) for pair in zip(*numbers[0], strict=True))


@rule("centred_squares", params="axes")
def _squares(op: Op) -> Iterator[Tiling]:
    """Tiles a variance, merging as Chan, Golub and LeVeque do, so no large sums are subtracted.

    The mean stays in two parts, or a slow drift would be rounded away a tile at a time.
    """
    shape, axes = op.inputs[0].shape, op.params["axes"]

    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        new = tile.bind()
        each = math.prod(shape[axis] for axis in axes) / tile.tiling.length
        before = jnp.asarray(tile.start, new[0].dtype)
        share, gap = tile.size / (before + tile.size), (new[0] - old[0]) + (new[1] - old[1])
        squares = added(old[2:], new[2] + gap * (gap * (before * share * each)))
        return unless_first(tile, [*added(old[:2], gap * share), *squares], [*new, old[3]]), []

    fold = Fold(_with_remainder(op), merge, lambda state: [*state[:2], state[2] + state[3]])
    yield from remaining(op, axes)
    yield from (tiling(op, [axis], None, fold=fold, order=1, counts=True) for axis in axes)
