"""Tilings of matrix products and convolutions."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from accelbuf.dtypes import canonical, is_float, is_integer
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.folds import accumulator, summing
from accelbuf.planning.rules.tilings import Fold, Reach, Tile, Tiling, changed, rule, scaled, tiling

_PRECISION = "precision preferred_element_type out_sharding"
_SMALL_RESULT = 1024  # results of up to this many elements get a compensated sum, at twice the size


def _contracting(op: Op, run: Callable[..., list[Any]] = Tile.bind) -> Fold | None:
    """The fold that sums tiles along a contracted axis. None if that might change the result."""
    (left, right), dtype = (value.dtype for value in op.inputs), op.outputs[0].dtype
    if is_float(left) and is_float(right) and is_integer(dtype):
        dtype = max(left, right, key=lambda each: each.itemsize)  # truncate only the total
    elif jnp.issubdtype(dtype, np.inexact) < any(
        jnp.issubdtype(t, np.inexact) for t in (left, right)
    ):
        return None
    dtype = accumulator(dtype)
    if (own := getattr(op.params["precision"], "accumulation_type", None)) and is_float(dtype):
        dtype = max(dtype, canonical(own), key=lambda each: each.itemsize)  # if precision sets one
    is_small = op.outputs[0].type.size <= _SMALL_RESULT
    return summing(op, dtype, partial(run, preferred_element_type=dtype), exactly=is_small)


def free_axes(op: Op) -> list[tuple[int | None, int | None]]:
    """For each axis of a product, the axes of the two operands that it comes from."""
    contracted, batch = op.params["dimension_numbers"]
    pairs: list[tuple[int | None, int | None]] = list(zip(*batch, strict=True))
    for side, operand in enumerate(op.inputs):
        free = [a for a in range(len(operand.shape)) if a not in (*contracted[side], *batch[side])]
        pairs += [(None, axis) if side else (axis, None) for axis in free]
    return pairs


@rule("dot_general", params=f"dimension_numbers {_PRECISION}")
def _dot(op: Op) -> Iterator[Tiling]:
    yield from (tiling(op, pair, axis) for axis, pair in enumerate(free_axes(op)))
    if fold := _contracting(op):
        contracted, _ = op.params["dimension_numbers"]
        yield from (tiling(op, pair, None, fold=fold) for pair in zip(*contracted, strict=True))


@rule(
    "conv_general_dilated",
    params=f"""window_strides padding lhs_dilation rhs_dilation dimension_numbers
    feature_group_count batch_group_count {_PRECISION}""",
)
def _convolution(op: Op) -> Iterator[Tiling]:
    image, kernel, result = op.params["dimension_numbers"]
    features, batches = op.params["feature_group_count"], op.params["batch_group_count"]
    if not all(value.type.size for value in op.inputs + op.outputs):
        return
    if batches == 1:
        yield tiling(op, [image[0], None], result[0])
    if features == batches == 1:
        yield tiling(op, [None, kernel[0]], result[1])
    else:
        yield _by_groups(op, *((image[1], "feature") if features > 1 else (image[0], "batch")))
    if features == 1 and (fold := _contracting(op)):
        yield tiling(op, [image[1], kernel[1]], None, fold=fold)
    for at, dilation in enumerate(op.params["lhs_dilation"]):
        if dilation == 1:
            yield from _along_space(op, at)
        elif op.params["window_strides"][at] == 1:
            yield _along_dilated_space(op, at)


def _by_groups(op: Op, axis: int, kind: str) -> Tiling:
    _, kernel, result = op.params["dimension_numbers"]
    name, outputs = f"{kind}_group_count", op.outputs[0].shape[result[1]]
    each = outputs // int(op.params[name])
    reach = scaled(axis, Fraction(op.inputs[0].shape[axis], outputs))

    def run(tile: Tile) -> list[Any]:
        return tile.bind(**{name: tile.size // each})

    return tiling(op, [reach, kernel[0]], result[1], run, grain=each)


def _along_space(op: Op, at: int) -> Iterator[Tiling]:
    """Tiles a spatial axis by result position, and by kernel position as its gradient needs."""
    image, kernel, result = (spec[2 + at] for spec in op.params["dimension_numbers"])
    stride, dilation = int(op.params["window_strides"][at]), int(op.params["rhs_dilation"][at])
    before, taps = int(op.params["padding"][at][0]), op.inputs[1].shape[kernel]

    def run(tile: Tile, **changes: Any) -> list[Any]:
        padding = changed(op.params["padding"], at, (0, 0))
        return tile.bind(tile.masked(0, 0), tile.operands[1], padding=padding, **changes)

    yield tiling(op, [Reach(image, stride, -before, (taps - 1) * dilation + 1), None], result, run)
    if fold := _contracting(op, run):
        reach = Reach(image, dilation, -before, (op.outputs[0].shape[result] - 1) * stride + 1)
        yield tiling(op, [reach, kernel], None, length=taps, fold=fold)


def _along_dilated_space(op: Op, at: int) -> Tiling:
    """Tiles a spatial axis of a transposed convolution, where result positions share an input."""
    image, kernel, result = (spec[2 + at] for spec in op.params["dimension_numbers"])
    spacing, before = int(op.params["lhs_dilation"][at]), int(op.params["padding"][at][0])
    span = (op.inputs[1].shape[kernel] - 1) * int(op.params["rhs_dilation"][at])
    first = -(before // spacing)
    more = max((span - 1 - before) // spacing - first + 1, 0)

    def run(tile: Tile) -> list[Any]:
        low, size = first * spacing + before, tile.operands[0].shape[image]
        padding = low, tile.size + span - low - (size - 1) * spacing - 1
        changes = changed(op.params["padding"], at, padding)
        return tile.bind(tile.masked(0, 0), tile.operands[1], padding=changes)

    stride = Fraction(1, spacing)
    return tiling(op, [Reach(image, stride, first, stride + more), None], result, run)
