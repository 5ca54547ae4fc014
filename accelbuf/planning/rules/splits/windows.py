"""Tilings of pooling (`reduce_window`) and its derivatives."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from accelbuf.dtypes import is_float, is_integer
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.tilings import Reach, Tile, Tiling, changed, rule, scaled, tiling

_WINDOW = "window_dimensions window_strides padding"
_DILATED = f"{_WINDOW} base_dilation window_dilation"


def _reaches(op: Op) -> Iterator[Reach]:
    """The input window that each pooled position reads, for each axis with no base dilation."""
    params = op.params
    ones = (1,) * len(params["window_dimensions"])
    for axis, size in enumerate(params["window_dimensions"]):
        if params.get("base_dilation", ones)[axis] == 1:
            window = (size - 1) * params.get("window_dilation", ones)[axis] + 1
            stride, before = params["window_strides"][axis], params["padding"][axis][0]
            yield Reach(axis, int(stride), -int(before), int(window))


def _is_padded(op: Op, axis: int) -> bool:
    return any(op.params["padding"][axis])


def _neutral(op: Op) -> Any:
    """The neutral value that a pooling operation pads with, or None if it is not known."""
    dtype, is_max = op.inputs[0].dtype, op.name.endswith("max")
    if op.name.endswith("sum"):
        return 0
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return np.array(limits.min if is_max else limits.max, dtype)
    if is_float(dtype) and dtype.itemsize > 1:
        return -np.inf if is_max else np.inf
    return None


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", params=_DILATED)
@rule("reduce_window", params=f"{_DILATED} jaxpr consts")
def _pooling(op: Op) -> Iterator[Tiling]:
    count = len(op.outputs)  # the general `reduce_window` also takes an initial value per array

    def run(tile: Tile) -> list[Any]:
        axis = tile.tiling.outputs[0] or 0
        if not _is_padded(op, axis):
            return tile.bind()
        padding = changed(op.params["padding"], axis, (0, 0))
        return tile.bind(tile.masked(0, _neutral(op)), padding=padding)

    # Backends differ on whether the general `reduce_window` applies its function to padding.
    can_pad = op.name != "reduce_window" and _neutral(op) is not None
    for reach in _reaches(op):
        if can_pad or not _is_padded(op, reach.axis):
            yield tiling(op, [reach] * count + [None] * (len(op.inputs) - count), reach.axis, run)


@rule("select_and_gather_add", params=f"{_DILATED} select_prim")
def _pooling_tangent(op: Op) -> Iterator[Tiling]:
    for reach in _reaches(op):
        if not _is_padded(op, reach.axis):
            yield tiling(op, [reach, reach], reach.axis)


@rule("select_and_scatter_add", params=f"{_WINDOW} select_prim")
def _pooling_gradient(op: Op) -> Iterator[Tiling]:
    """Tiles a pooling gradient along axes whose windows neither overlap nor leave a remainder."""
    pooled, whole = (value.shape for value in op.inputs)
    for axis, stride, _, window in _reaches(op):
        if window <= stride and pooled[axis] * stride == whole[axis] and not _is_padded(op, axis):
            yield tiling(op, [scaled(axis, Fraction(1, stride)), axis], axis)
