"""Tilings of the operations that move elements without changing them."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.tilings import (
    Reach,
    Tile,
    Tiling,
    changed,
    rule,
    scaled,
    tiling,
    untouched,
)


def _with_shape(tile: Tile) -> list[Any]:
    return tile.bind(shape=tile.shape())


@rule("broadcast_in_dim", params="shape broadcast_dimensions sharding")
def _broadcast(op: Op) -> Iterator[Tiling]:
    source = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"])}
    for axis, size in enumerate(op.outputs[0].shape):
        kept = axis in source and op.inputs[0].shape[source[axis]] == size
        yield tiling(op, [source[axis] if kept else None], axis, _with_shape)


@rule("optimization_barrier")
def _barrier(op: Op) -> Iterator[Tiling]:
    if len(op.inputs) == 1:  # `without_calls` has already given each value a barrier of its own
        yield from untouched(op)


@rule("empty", params="shape dtype out_sharding")
def _empty(op: Op) -> Iterator[Tiling]:
    return untouched(op, run=_with_shape)


@rule("iota", params="dtype shape dimension sharding")
def _iota(op: Op) -> Iterator[Tiling]:
    def count(tile: Tile) -> list[Any]:
        (counted,) = tile.bind(shape=tile.shape(), dtype=np.dtype(np.int32))
        return [(counted + tile.start).astype(op.params["dtype"])]

    yield from untouched(op, [op.params["dimension"]], run=_with_shape)
    yield tiling(op, [], op.params["dimension"], count, counts=True)


@rule("transpose", params="permutation")
def _transpose(op: Op) -> Iterator[Tiling]:
    return (tiling(op, [source], axis) for axis, source in enumerate(op.params["permutation"]))


@rule("reshape", params="new_sizes dimensions sharding")
def _reshape(op: Op) -> Iterator[Tiling]:
    """Tiles a reshape along axes whose preceding axes have the same total size before and after."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    if op.params.get("dimensions") or 0 in old:
        return
    outside = {math.prod(old[:axis]): axis for axis, size in enumerate(old) if size > 1}
    for axis, size in enumerate(new):
        if size > 1 and (source := outside.get(math.prod(new[:axis]))) is not None:
            reach = scaled(source, Fraction(old[source], size))
            yield tiling(op, [reach], axis, lambda tile: tile.bind(new_sizes=tile.shape()))


def remaining(op: Op, gone: Any, operands: int = 1) -> Iterator[Tiling]:
    """Tilings along the axes that survive when `op` removes `gone` from its first `operands`."""
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in np.atleast_1d(gone)]
    for axis, source in enumerate(kept):
        yield tiling(op, [source] * operands + [None] * (len(op.inputs) - operands), axis)


@rule("squeeze", params="dimensions")
def _squeeze(op: Op) -> Iterator[Tiling]:
    return remaining(op, op.params["dimensions"])


@rule("unstack", params="axis")
def _unstack(op: Op) -> Iterator[Tiling]:
    return remaining(op, op.params["axis"])


@rule("stack", params="axis")
def _stack(op: Op) -> Iterator[Tiling]:
    for axis in range(len(op.inputs[0].shape)):
        yield tiling(op, [axis] * len(op.inputs), axis + (axis >= op.params["axis"]))


@rule("split", params="sizes axis")
def _split(op: Op) -> Iterator[Tiling]:
    return untouched(op, [op.params["axis"]])


@rule("tile", params="reps")
def _tile(op: Op) -> Iterator[Tiling]:
    if len(op.params["reps"]) == len(op.inputs[0].shape):
        yield from untouched(op, [axis for axis, n in enumerate(op.params["reps"]) if n != 1])


@rule("rev", params="dimensions")
def _reverse(op: Op) -> Iterator[Tiling]:
    yield from untouched(op, op.params["dimensions"])
    for axis in map(int, op.params["dimensions"]):
        yield tiling(op, [Reach(axis, -1, op.inputs[0].shape[axis] - 1)], axis)


@rule("slice", params="start_indices limit_indices strides")
def _slice(op: Op) -> Iterator[Tiling]:
    starts, limits = op.params["start_indices"], op.params["limit_indices"]

    def run(tile: Tile) -> list[Any]:
        axis = tile.tiling.outputs[0] or 0
        size = tile.operands[0].shape[axis]
        return tile.bind(
            start_indices=changed(starts, axis, 0), limit_indices=changed(limits, axis, size)
        )

    for axis, stride in enumerate(op.params["strides"] or (1,) * len(starts)):
        yield tiling(op, [Reach(axis, int(stride), int(starts[axis]))], axis, run)


@rule("pad", params="padding_config")
def _pad(op: Op) -> Iterator[Tiling]:
    config = op.params["padding_config"]

    def run(tile: Tile) -> list[Any]:
        fill, others = tile.operands[1], changed(config, tile.tiling.outputs[0] or 0, (0, 0, 0))
        return tile.bind(tile.masked(0, fill), fill, padding_config=others)

    for axis, (before, _, between) in enumerate(config):
        if not between:
            yield tiling(op, [Reach(axis, 1, -int(before)), None], axis, run)


@rule("concatenate", params="dimension")
def _concatenate(op: Op) -> Iterator[Tiling]:
    def choose(tile: Tile) -> list[Any]:
        result, *others = (at for at, reach in enumerate(tile.tiling.inputs) if reach)
        chosen = tile.operands[result]
        for at in others:
            chosen = jnp.where(tile.inside(at), tile.operands[at], chosen)
        return [chosen]

    axis = int(op.params["dimension"])
    yield from untouched(op, [axis])
    sizes = [value.shape[axis] for value in op.inputs]
    starts = itertools.accumulate(sizes, initial=0)
    reaches = [Reach(axis, 1, -at) if n else None for n, at in zip(sizes, starts, strict=False)]
    yield tiling(op, reaches, axis, choose)
