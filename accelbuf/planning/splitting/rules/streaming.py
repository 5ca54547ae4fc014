"""Reductions that would need an earlier one over the same axis, in forms that need only one pass.

`planning/streaming.py` finds where they apply. Each gives the statistic that it is taken about, so
that pieces can be merged, and so that the result can be moved to any other.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from accelbuf.planning.graph import Op
from accelbuf.planning.splitting.folds import Arrays, reducing, unless_first, zeros_for
from accelbuf.planning.splitting.rules.products import free_axes
from accelbuf.planning.splitting.rules.shapes import remaining
from accelbuf.planning.splitting.ways import Fold, Piece, Way, rule, way


def finite(peak: Any) -> Any:
    """What is subtracted before `exp`: the maximum, unless that would give `inf - inf`."""
    return jnp.where(jnp.isfinite(peak), peak, 0)


def rescaling(peak: Any, wanted: Any) -> Any:
    """Turns sums of `exp(x - finite(peak))` into sums of `exp(x - wanted)`."""
    return jnp.where(jnp.isneginf(peak) & ~jnp.isneginf(wanted), 0, jnp.exp(finite(peak) - wanted))


def _exponentials(x: Any, axes: Sequence[int]) -> tuple[Any, Any]:
    peak = jnp.max(x, axes)
    return peak, jnp.exp(x - lax.expand_dims(finite(peak), axes))


def shifted_sum(x: Any, *, axes: Sequence[int]) -> list[Any]:
    peak, weights = _exponentials(x, axes)
    return [peak, weights.sum(axes)]


def shifted_dot(x: Any, values: Any, **params: Any) -> list[Any]:
    (axes, _), _ = params["dimension_numbers"]
    peak, weights = _exponentials(x, axes)
    return [peak, lax.dot_general(weights, values, **params)]


def centred_squares(x: Any, *, axes: Sequence[int]) -> list[Any]:
    mean = x.mean(axes)
    return [mean, jnp.square(x - lax.expand_dims(mean, axes)).sum(axes)]


def beside_product(peak: Any, numbers: Any, rank: int) -> Any:
    """A statistic of the left operand's uncontracted axes, as it broadcasts with the product."""
    (contracted, _), (batch, _) = numbers
    kept = [axis for axis in range(peak.ndim + len(contracted)) if axis not in contracted]
    order = [kept.index(axis) for axis in (*batch, *(a for a in kept if a not in batch))]
    return lax.expand_dims(lax.transpose(peak, order), range(peak.ndim, rank))


def _shifted(op: Op, spread: Any) -> Fold:
    def combine(old: Arrays, new: Arrays) -> Arrays:
        peak = jnp.maximum(old[0], new[0])
        total = sum(x * spread(rescaling(own, finite(peak))) for own, x in (old, new))
        return [peak, total]

    return reducing([(value, value.dtype) for value in op.outputs], Piece.bind, combine)


@rule("shifted_sum", params="axes")
def _sum(op: Op) -> Iterator[Way]:
    yield from remaining(op, op.params["axes"])
    fold = _shifted(op, lambda x: x)
    yield from (way(op, [axis], None, fold=fold) for axis in op.params["axes"])


@rule("shifted_dot", params="dimension_numbers precision")
def _dot(op: Op) -> Iterator[Way]:
    numbers = op.params["dimension_numbers"]
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in numbers[0][0]]
    for axis, (left, right) in enumerate(free_axes(op)):
        if left is not None:
            yield way(op, [left, right], [kept.index(left), axis])
    fold = _shifted(op, lambda x: beside_product(x, numbers, len(op.outputs[1].shape)))
    yield from (way(op, pair, None, fold=fold) for pair in zip(*numbers[0], strict=True))


@rule("centred_squares", params="axes")
def _squares(op: Op) -> Iterator[Way]:
    """Merged as by Chan, Golub and LeVeque, which never subtracts two large sums."""
    shape, axes = op.inputs[0].shape, op.params["axes"]

    def merge(piece: Piece, old: list[Any]) -> tuple[Arrays, Arrays]:
        new = piece.bind()
        each = math.prod(shape[axis] for axis in axes) / piece.way.length
        before = jnp.asarray(piece.start, new[0].dtype)
        share, gap = piece.size / (before + piece.size), new[0] - old[0]
        merged = [old[0] + gap * share, old[1] + new[1] + gap * gap * (before * share * each)]
        return unless_first(piece, merged, new), []

    yield from remaining(op, axes)
    for axis in axes:
        yield way(op, [axis], None, fold=Fold(zeros_for(op), merge), order=1, counts=True)
