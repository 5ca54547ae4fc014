"""Tilings of gathers, scatters, dynamic slices and dynamic updates."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.folds import Arrays, zeros_for
from accelbuf.planning.rules.tilings import (
    Fold,
    Reach,
    Tile,
    Tiling,
    changed,
    positions,
    rule,
    tiling,
)

Mode = lax.GatherScatterMode
MODES = (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)
_INDEXED = "dimension_numbers unique_indices indices_are_sorted mode out_sharding"
_UNORDERED = {"unique_indices": False, "indices_are_sorted": False}
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


def as_int32(indices: Any) -> Any:
    """Casts indices to int32, saturating so that one that is out of bounds stays so."""
    own, wanted = ml_dtypes.iinfo(indices.dtype), np.iinfo(np.int32)
    low, high = max(own.min, wanted.min), min(own.max, wanted.max)
    bounds = (np.array(bound, indices.dtype) for bound in (low, high))
    return jnp.clip(indices, *bounds).astype(np.int32)


def _shifted(indices: Any, indexed: Sequence[int], axis: int, tile: Tile) -> tuple[Any, Any]:
    """Rebases index vectors to a tile of `axis`. Also returns a mask of those inside the tile."""
    at = list(indexed).index(axis)
    row = indices[..., at]
    hit = (row >= tile.start) & (row - tile.start < tile.size)
    local = jnp.where(hit, row - tile.start, -1)
    return jnp.where(np.arange(len(indexed)) == at, local[..., None], indices), hit


def _resizing(tile: Tile) -> list[Any]:
    """Runs one tile of a slice or gather that takes the whole of the tiled axis."""
    reach = tile.tiling.inputs[0]
    assert reach is not None
    return tile.bind(slice_sizes=changed(tile.op.params["slice_sizes"], reach.axis, tile.size))


@rule("dynamic_slice", params="slice_sizes")
def _dynamic_slice(op: Op) -> Iterator[Tiling]:
    for axis, (full, size) in enumerate(zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)):
        if size == full:
            yield tiling(op, [axis] + [None] * (len(op.inputs) - 1), axis, _resizing)


@rule("dynamic_update_slice")
def _dynamic_update(op: Op) -> Iterator[Tiling]:
    target, update, *starts = op.inputs
    whole = [None] * len(starts)
    for axis, (full, size) in enumerate(zip(target.shape, update.shape, strict=True)):
        if size == full:
            yield tiling(op, [axis, axis, *whole], axis)
        elif starts[axis].literal is not None:
            start = min(max(int(starts[axis].literal), 0), full - size)
            yield tiling(op, [axis, Reach(axis, 1, -start), *whole], axis, _update_window)
        elif size:
            yield tiling(op, [axis, None, *whole], axis, _update_anywhere, counts=True)


def _update_window(tile: Tile) -> list[Any]:
    # The update's tile is as long as the target's, so its start on that axis is clamped to 0.
    return [jnp.where(tile.inside(1), tile.bind()[0], tile.operands[0])]


def _update_anywhere(tile: Tile) -> list[Any]:
    target, update, *starts = tile.operands
    axis = tile.tiling.outputs[0] or 0
    length = update.shape[axis]
    start = jnp.clip(as_int32(jnp.asarray(starts[axis])), 0, tile.op.inputs[0].shape[axis] - length)
    at = positions(tile.start - start, tile.size, axis, target.ndim)
    aligned = jnp.take(update, at.reshape(-1), axis, mode="clip")
    return [jnp.where((at >= 0) & (at < length), tile.bind(target, aligned, *starts)[0], target)]


@rule("gather", params=f"{_INDEXED} slice_sizes fill_value")
def _gather(op: Op) -> Iterator[Tiling]:
    numbers, table = op.params["dimension_numbers"], op.inputs[0].shape
    if op.params["mode"] not in MODES:
        return
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    paired, batch = dict(pairs), _batch_axes(op)
    yield from (tiling(op, [paired.get(source), source], axis) for source, axis in enumerate(batch))
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(table)) if axis not in gone]
    for source, axis in zip(windows, numbers.offset_dims, strict=True):
        if op.params["slice_sizes"][source] == table[source]:
            yield tiling(op, [source, None], axis, _resizing)
    if _is_countable(op) and not op.inputs[0].type.element.is_key:
        for axis in set(numbers.start_index_map).intersection(numbers.collapsed_slice_dims):
            fold = Fold(zeros_for(op), _gather_from_tile)
            yield tiling(op, [axis, None], None, fold=fold, counts=True)


def _batch_axes(op: Op) -> list[int]:
    windows = op.params["dimension_numbers"].offset_dims
    return [axis for axis in range(len(op.outputs[0].shape)) if axis not in windows]


def _is_countable(op: Op) -> bool:
    return max(op.inputs[0].shape, default=0) <= np.iinfo(np.int32).max


def _gather_from_tile(tile: Tile, state: list[Any]) -> tuple[Arrays, Arrays]:
    """Gathers from one tile of the table, filling in the results whose indices point into it."""
    op, (table, indices), reach = tile.op, tile.operands, tile.tiling.inputs[0]
    assert reach is not None
    indexed, indices = op.params["dimension_numbers"].start_index_map, as_int32(indices)
    if op.params["mode"] != Mode.FILL_OR_DROP:
        last = [op.inputs[0].shape[axis] - op.params["slice_sizes"][axis] for axis in indexed]
        indices = jnp.clip(indices, 0, np.array(last, np.int32))
    local, hit = _shifted(indices, indexed, reach.axis, tile)
    mode = Mode.CLIP if op.params["mode"] == Mode.PROMISE_IN_BOUNDS else op.params["mode"]
    (found,) = tile.bind(table, local, mode=mode, **_UNORDERED)
    # The first tile also writes the fill value for the indices that fall in no tile.
    taken = lax.broadcast_in_dim(hit | tile.first, found.shape, _batch_axes(op))
    return [jnp.where(taken, found, state[0])], []


@rule(*SCATTERS, params=f"{_INDEXED} update_jaxpr update_consts")
def _scatter(op: Op) -> Iterator[Tiling]:
    numbers, (target, _, updates) = op.params["dimension_numbers"], (v.shape for v in op.inputs)
    if op.params["mode"] not in MODES:
        return
    yield from _by_updates(op)
    for axis, source in _window_axes(op).items():
        if updates[source] == target[axis]:
            yield tiling(op, [axis, None, source], axis)
        elif (start := _known_start(op, axis)) is not None:
            run = functools.partial(_scatter_window, axis)
            yield tiling(op, [axis, None, Reach(source, 1, -start)], axis, run)
    if _is_countable(op):
        for axis in set(numbers.scatter_dims_to_operand_dims) & set(numbers.inserted_window_dims):
            yield tiling(op, [axis, None, None], axis, _scatter_into_tile, counts=True)


def _window_axes(op: Op) -> dict[int, int]:
    """Maps each window axis of a scatter's target to the matching axis of the updates."""
    numbers = op.params["dimension_numbers"]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(op.inputs[0].shape)) if axis not in gone]
    return dict(zip(windows, numbers.update_window_dims, strict=True))


def _by_updates(op: Op) -> Iterator[Tiling]:
    numbers, updates = op.params["dimension_numbers"], op.inputs[2].shape
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    paired = dict(pairs)
    batch = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    fold = Fold(lambda target: [target], lambda p, old: (p.bind(*old, *p.operands[1:]), []))
    # When updates set the same place the last wins. Only tiling the outermost axis preserves that.
    is_commutative, is_outermost = op.name != "scatter" or op.params["unique_indices"], True
    for index, axis in enumerate(batch):
        if index in paired:
            yield tiling(op, [paired[index], index, axis], paired[index])
        elif is_commutative or is_outermost:
            yield tiling(op, [None, index, axis], None, fold=fold, seeds=(0,), order=1)
            is_outermost &= updates[axis] == 1


def _known_start(op: Op, axis: int) -> int | None:
    """The start on `axis` of a scatter's only window, if that is constant and in bounds."""
    indices = op.inputs[1]
    indexed = list(op.params["dimension_numbers"].scatter_dims_to_operand_dims)
    if indices.literal is None or len(indices.shape) != 1:
        return None
    start = int(np.asarray(indices.literal)[indexed.index(axis)]) if axis in indexed else 0
    size = op.inputs[2].shape[_window_axes(op)[axis]]
    return start if 0 <= start <= op.inputs[0].shape[axis] - size else None


def _scatter_window(axis: int, tile: Tile) -> list[Any]:
    target, _, updates = tile.operands
    indexed = np.array(tile.op.params["dimension_numbers"].scatter_dims_to_operand_dims)
    indices = np.asarray(tile.op.inputs[1].literal)
    (new,) = tile.bind(target, (indices * (indexed != axis)).astype(indices.dtype), updates)
    inside = tile.inside(2).reshape(changed((1,) * target.ndim, axis, tile.size))
    return [jnp.where(inside, new, target)]


def _scatter_into_tile(tile: Tile) -> list[Any]:
    """Scatters into one tile of the target, dropping the updates that belong to other tiles."""
    op, (target, indices, updates) = tile.op, tile.operands
    indexed = op.params["dimension_numbers"].scatter_dims_to_operand_dims
    indices = as_int32(jnp.asarray(indices))
    if op.params["mode"] == Mode.CLIP:
        width = {axis: updates.shape[source] for axis, source in _window_axes(op).items()}
        last = [op.inputs[0].shape[axis] - width.get(axis, 1) for axis in indexed]
        indices = jnp.clip(indices, 0, np.array(last, np.int32))
    local, _ = _shifted(indices, indexed, tile.tiling.outputs[0] or 0, tile)
    return tile.bind(target, local, updates, mode=Mode.FILL_OR_DROP, **_UNORDERED)
