"""Tilings of `unmerged`: a reshape that merges two axes, an operation, and the reshape back.

`passes/canonical/merged_axes.py` creates it. Each tile merges its own part of the two axes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.tilings import Tile, Tiling, rule, tiling, tilings_of


def parted_shape(array: Any, axis: int, outer: int) -> tuple[int, ...]:
    shape = array.shape
    return (*shape[:axis], outer, shape[axis] // outer, *shape[axis + 1 :])


def unmerged(*arrays: Any, merged: Op, along: Tiling) -> list[Any]:
    """Merges two axes, runs `merged`, and splits them again. `along` tiles the merged axis."""
    array, axis = next((x, r.axis) for x, r in zip(arrays, along.inputs, strict=True) if r)
    outer, inner = array.shape[axis : axis + 2]
    assert along.run is not None
    made = along.run(Tile(merged, along, _merged(arrays, along), 0, outer * inner))
    return _parted(made, along, outer)


def _merged(arrays: Sequence[Any], along: Tiling) -> list[Any]:
    return [
        x.reshape(*x.shape[: r.axis], -1, *x.shape[r.axis + 2 :]) if r else x
        for x, r in zip(arrays, along.inputs, strict=True)
    ]


def _parted(arrays: Sequence[Any], along: Tiling, outer: int) -> list[Any]:
    pairs = zip(arrays, along.outputs, strict=True)
    return [x.reshape(parted_shape(x, axis or 0, outer)) for x, axis in pairs]


@rule("unmerged", params="merged along")
def _unmerged(op: Op) -> Iterator[Tiling]:
    merged, along = op.params["merged"], op.params["along"]
    for factor in (0, 1):
        inputs = [reach and reach.axis + factor for reach in along.inputs]
        yield tiling(op, inputs, [axis + factor for axis in along.outputs], exact=along.exact)
    outer = op.outputs[0].shape[along.outputs[0]]
    for other in tilings_of(merged):
        if other.fold is None and other.outputs != along.outputs:

            def run(tile: Tile, other: Any = other) -> list[Any]:
                operands = _merged(tile.operands, along)
                made = other.run(tile._replace(op=merged, tiling=other, operands=operands))
                return _parted(made, along, outer)

            reaches = tuple(
                reach._replace(axis=reach.axis + (reach.axis > own.axis))
                if reach and own
                else reach
                for reach, own in zip(other.inputs, along.inputs, strict=True)
            )
            axes = tuple(a + (a > b) for a, b in zip(other.outputs, along.outputs, strict=True))
            yield replace(other, inputs=reaches, outputs=axes, run=run)
