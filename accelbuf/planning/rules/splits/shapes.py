"""Operations that move elements without changing them."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.ways import (
    Piece,
    Reach,
    Way,
    changed,
    rule,
    scaled,
    untouched,
    way,
)


def _with_shape(piece: Piece) -> list[Any]:
    return piece.bind(shape=piece.shape())


@rule("broadcast_in_dim", params="shape broadcast_dimensions sharding")
def _broadcast(op: Op) -> Iterator[Way]:
    source = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"])}
    for axis, size in enumerate(op.outputs[0].shape):
        kept = axis in source and op.inputs[0].shape[source[axis]] == size
        yield way(op, [source[axis] if kept else None], axis, _with_shape)


@rule("optimization_barrier")
def _barrier(op: Op) -> Iterator[Way]:
    if len(op.inputs) == 1:  # opening a graph gives each value a barrier of its own
        yield from untouched(op)


@rule("empty", params="shape dtype out_sharding")
def _empty(op: Op) -> Iterator[Way]:
    return untouched(op, run=_with_shape)


@rule("iota", params="dtype shape dimension sharding")
def _iota(op: Op) -> Iterator[Way]:
    def count(piece: Piece) -> list[Any]:
        (counted,) = piece.bind(shape=piece.shape(), dtype=np.dtype(np.int32))
        return [(counted + piece.start).astype(op.params["dtype"])]

    yield from untouched(op, [op.params["dimension"]], run=_with_shape)
    yield way(op, [], op.params["dimension"], count, counts=True)


@rule("transpose", params="permutation")
def _transpose(op: Op) -> Iterator[Way]:
    return (way(op, [source], axis) for axis, source in enumerate(op.params["permutation"]))


@rule("reshape", params="new_sizes dimensions sharding")
def _reshape(op: Op) -> Iterator[Way]:
    """Two axes correspond if equally many elements lie outside each."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    if op.params.get("dimensions") or 0 in old:
        return
    outside = {math.prod(old[:axis]): axis for axis, size in enumerate(old) if size > 1}
    for axis, size in enumerate(new):
        if size > 1 and (source := outside.get(math.prod(new[:axis]))) is not None:
            reach = scaled(source, Fraction(old[source], size))
            yield way(op, [reach], axis, lambda piece: piece.bind(new_sizes=piece.shape()))


def remaining(op: Op, gone: Any, operands: int = 1) -> Iterator[Way]:
    """For an operation that removes the axes `gone` from its first `operands`."""
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in np.atleast_1d(gone)]
    for axis, source in enumerate(kept):
        yield way(op, [source] * operands + [None] * (len(op.inputs) - operands), axis)


@rule("squeeze", params="dimensions")
def _squeeze(op: Op) -> Iterator[Way]:
    return remaining(op, op.params["dimensions"])


@rule("unstack", params="axis")
def _unstack(op: Op) -> Iterator[Way]:
    return remaining(op, op.params["axis"])


@rule("stack", params="axis")
def _stack(op: Op) -> Iterator[Way]:
    for axis in range(len(op.inputs[0].shape)):
        yield way(op, [axis] * len(op.inputs), axis + (axis >= op.params["axis"]))


@rule("split", params="sizes axis")
def _split(op: Op) -> Iterator[Way]:
    return untouched(op, [op.params["axis"]])


@rule("tile", params="reps")
def _tile(op: Op) -> Iterator[Way]:
    if len(op.params["reps"]) == len(op.inputs[0].shape):
        yield from untouched(op, [axis for axis, n in enumerate(op.params["reps"]) if n != 1])


@rule("rev", params="dimensions")
def _reverse(op: Op) -> Iterator[Way]:
    yield from untouched(op, op.params["dimensions"])
    for axis in map(int, op.params["dimensions"]):
        yield way(op, [Reach(axis, -1, op.inputs[0].shape[axis] - 1)], axis)


@rule("slice", params="start_indices limit_indices strides")
def _slice(op: Op) -> Iterator[Way]:
    starts, limits = op.params["start_indices"], op.params["limit_indices"]

    def run(piece: Piece) -> list[Any]:
        axis = piece.way.outputs[0] or 0
        size = piece.operands[0].shape[axis]
        return piece.bind(
            start_indices=changed(starts, axis, 0), limit_indices=changed(limits, axis, size)
        )

    for axis, stride in enumerate(op.params["strides"] or (1,) * len(starts)):
        yield way(op, [Reach(axis, int(stride), int(starts[axis]))], axis, run)


@rule("pad", params="padding_config")
def _pad(op: Op) -> Iterator[Way]:
    config = op.params["padding_config"]

    def run(piece: Piece) -> list[Any]:
        fill, others = piece.operands[1], changed(config, piece.way.outputs[0] or 0, (0, 0, 0))
        return piece.bind(piece.masked(0, fill), fill, padding_config=others)

    for axis, (before, _, between) in enumerate(config):
        if not between:
            yield way(op, [Reach(axis, 1, -int(before)), None], axis, run)


@rule("concatenate", params="dimension")
def _concatenate(op: Op) -> Iterator[Way]:
    def choose(piece: Piece) -> list[Any]:
        result, *others = (at for at, reach in enumerate(piece.way.inputs) if reach)
        chosen = piece.operands[result]
        for at in others:
            chosen = jnp.where(piece.inside(at), piece.operands[at], chosen)
        return [chosen]

    axis = int(op.params["dimension"])
    yield from untouched(op, [axis])
    sizes = [value.shape[axis] for value in op.inputs]
    starts = itertools.accumulate(sizes, initial=0)
    reaches = [Reach(axis, 1, -at) if n else None for n, at in zip(sizes, starts, strict=False)]
    yield way(op, reaches, axis, choose)
