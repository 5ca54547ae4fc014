"""Constant folding for a few iterations of the loops over tiles, and a few elements of each array.

That is enough to see how much of a tile a mask hides, if the mask is made from positions.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from accelbuf.planning.ir.folding import ELEMENTWISE, Array, Constants
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.patterns import Producers
from accelbuf.planning.ir.program import Tiles

SAMPLES = 16  # how many iterations of a loop are sampled
_POINTS = 257  # how many elements are sampled along each axis of a large array
_LARGE = 2**18  # arrays of more elements than this are sampled, not folded in full


class Samples(Constants):
    def thinned(self, array: Array) -> Array:
        """Samples each long axis of an array at evenly spaced points, including both ends."""
        for axis, size in enumerate(array.shape):
            if size > _POINTS:
                array = array.take(np.linspace(0, size - 1, _POINTS).round().astype(int), axis)
        return array

    def _input(self, value: Value) -> Array | None:
        return value.samples() if value.samples else None

    def _result(self, op: Op, arrays: list[Any]) -> Array | None:
        (result,) = op.outputs
        if max(value.type.size for value in (result, *op.inputs)) <= _LARGE or not arrays:
            return super()._result(op, arrays)
        if op.name == "reshape" and _long(result.shape) == _long(op.inputs[0].shape):
            sizes = (
                n
                for n, full in zip(arrays[0].shape[1:], op.inputs[0].shape, strict=True)
                if full > 1
            )
            return np.reshape(arrays[0], (-1, *(next(sizes) if n > 1 else 1 for n in result.shape)))
        is_plain = op.name in ELEMENTWISE or op.name in ("broadcast_in_dim", "squeeze", "transpose")
        return super()._result(op, list(map(self.thinned, arrays))) if is_plain else None


def _long(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def is_index(value: Value) -> bool:
    return getattr(value.dtype, "kind", "") in ("b", "i", "u") and value.type.size <= _LARGE


def sampled_iterations(count: int) -> Array:
    return ((np.arange(SAMPLES) + 0.5) * count / SAMPLES).astype(np.int32)


def of_operand(
    value: Value, tile: Value, tiles: Tiles | None, numbers: Array, producer: Producers
) -> Callable[[], Array | None]:
    """A lazy function for an operand's tiles in the loop iterations listed in `numbers`."""

    def sampled() -> Array | None:
        whole = Samples(producer).of(value)
        if whole is None or tiles is None:
            return whole
        size, rows = tile.shape[tiles.axis], np.broadcast_to(whole, (SAMPLES, *value.shape))
        places = (tiles.starts[number] + np.arange(size) for number in numbers)
        return np.stack([x.take(at, tiles.axis) for x, at in zip(rows, places, strict=True)])

    return functools.cache(sampled)
