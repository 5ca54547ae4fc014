"""Reads and writes a strided view of an array with XLA ops.

The storage's axes are kept wherever the view respects them, and joined where it does not. Each
such group is then a one-dimensional problem: slice out the span that the view touches, and unfold
it into the view's axes. Where the spans start is an argument of the program, not a part of it, so
one compilation serves a view at every position.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import HostArray, Shape, bit_width, is_float
from accelbuf.layout.strided import Axis, Layout, merged, span_of

_MOST_SHIFTS = 64  # the most shifted slices for a windowed view; more compile too slowly
_MOST_WASTE = 4  # a view that would make over this multiple of its elements is gathered instead


@dataclass(frozen=True, slots=True)
class Lowering:
    """The static part of a strided view, which is compiled in. Its offset is passed as `starts`."""

    grouped: Shape  # the storage's shape, with some axes joined
    groups: tuple[tuple[Axis, ...], ...]  # the view's axes within each axis of `grouped`
    order: Shape  # the view's axis number for each `Axis` in `groups`
    reversed_axes: Shape
    shape: Shape

    @property
    def spans(self) -> Shape:
        return tuple(map(span_of, self.groups))

    @property
    def moves(self) -> bool:
        """Whether the view spans only part of the storage, so `read` and `write` need `starts`."""
        return self.spans != self.grouped and 0 not in self.shape

    def read(self, storage: jax.Array, starts: Any) -> jax.Array:
        if 0 in self.shape:
            return jnp.zeros(self.shape, storage.dtype)
        x = lax.reshape(storage, self.grouped)
        if self.moves:
            x = lax.dynamic_slice(x, self._corner(starts), self.spans)
        for at, axes in reversed(list(enumerate(self.groups))):
            x = _unfold(x, at, merged(axes))
        x = lax.reshape(x, [self.shape[i] for i in self.order])
        x = lax.transpose(x, np.argsort(self.order).tolist())
        x = lax.broadcast_in_dim(x, self.shape, sorted(self.order))
        return lax.rev(x, self.reversed_axes) if self.reversed_axes else x

    def write(self, storage: jax.Array, starts: Any, values: jax.Array) -> jax.Array:
        """The storage with `values` in the view, which must not be empty or overlap itself."""
        rank = len(self.shape)
        x = lax.broadcast_in_dim(values, self.shape, range(rank)[rank - values.ndim :])
        x = lax.rev(x, self.reversed_axes) if self.reversed_axes else x
        x = lax.reshape(x, [self.shape[i] for i in sorted(self.order)])
        x = lax.transpose(x, np.argsort(np.argsort(self.order)).tolist())
        x = lax.reshape(x, [math.prod(axis.size for axis in axes) for axes in self.groups])
        target, corner = lax.reshape(storage, self.grouped), self._corner(starts)
        scattered = [at for at, span in enumerate(self.spans) if x.shape[at] != span]
        if not scattered:
            return lax.reshape(lax.dynamic_update_slice(target, x, corner), storage.shape)
        # One index for each run of elements: the axes past the last scattered one move as a window.
        count = scattered[-1] + 1
        lines = [corner[at] + _positions(self.groups[at]) for at in range(count)]
        rest = [jnp.full(x.shape[:count], start) for start in corner[count:]]
        indices = jnp.stack([*jnp.meshgrid(*lines, indexing="ij"), *rest], axis=-1)
        numbers = lax.ScatterDimensionNumbers(
            tuple(range(count, x.ndim)), tuple(range(count)), tuple(range(x.ndim))
        )
        target = lax.scatter(
            target, indices, x, numbers, unique_indices=True, mode="promise_in_bounds"
        )
        return lax.reshape(target, storage.shape)

    def _corner(self, starts: Any) -> list[Any]:
        pairs = enumerate(zip(self.spans, self.grouped, strict=True))
        return [np.uint32(0) if span == size else starts[at] for at, (span, size) in pairs]


@functools.lru_cache(maxsize=1024)
def lower(layout: Layout, storage_shape: Shape) -> tuple[Lowering, HostArray]:
    """How to read or write `layout`, and the `starts` that place it."""
    if not layout.size:
        return Lowering(storage_shape, (), (), (), layout.shape), np.zeros(0, np.uint32)
    core, first = layout.core(), layout.first
    pitches = [math.prod(storage_shape)]
    for pitch in Layout.dense(storage_shape).strides:
        inner = [axis for axis in core if axis.stride % pitch]
        if pitch < pitches[-1] and first % pitch + span_of(inner) <= pitch:
            pitches.append(pitch)
    bounds = list(itertools.pairwise(pitches))
    groups = tuple(
        tuple(Axis(size, stride // low) for size, stride in core if low <= stride < high)
        for high, low in bounds
    )
    lowering = Lowering(
        tuple(high // low for high, low in bounds),
        groups,
        tuple(layout.order()),
        tuple(i for i in sorted(layout.order()) if layout.strides[i] < 0),
        layout.shape,
    )
    return lowering, np.array([first % high // low for high, low in bounds], np.uint32)


def as_bits(x: jax.Array) -> jax.Array:
    """Bitcasts 8- and 16-bit floats to integers, or XLA may widen them and change a NaN's bits."""
    if is_float(x.dtype) and bit_width(x.dtype) in (8, 16):
        return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    return x


def from_bits(x: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _positions(axes: tuple[Axis, ...] | list[Axis]) -> jax.Array:
    grid = jnp.zeros((), np.uint32)
    for size, stride in axes:
        grid = grid[..., None] + lax.iota(np.uint32, size) * np.uint32(stride)
    return grid.reshape(-1)


def _unfold(x: jax.Array, at: int, axes: list[Axis]) -> jax.Array:
    """Extracts the strided `axes` from axis `at` of `x`, which holds exactly their span."""
    if len(axes) <= 1:
        return lax.slice_in_dim(x, 0, None, axes[0].stride, at) if axes else x
    (count, step), width = axes[0], span_of(axes[1:])
    needed = math.prod(axis.size for axis in axes)
    if count * width > _MOST_WASTE * max(needed, x.shape[at]):
        return jnp.take(x, _positions(axes), at, mode="clip")
    return _unfold(_windows(x, at, count, step, width), at + 1, axes[1:])


def _windows(x: jax.Array, at: int, count: int, step: int, width: int) -> jax.Array:
    """Replaces axis `at` by `count` windows of `width`, `step` apart."""
    shifts = -(-width // step)
    if count <= min(shifts, _MOST_SHIFTS):
        starts = range(0, count * step, step)
        return jnp.stack([lax.slice_in_dim(x, i, i + width, axis=at) for i in starts], at)
    if count <= shifts:
        return lax.slice_in_dim(_skewed(x, at, count, step), 0, width, axis=at + 1)
    rows = _refolded(x, at, (count + shifts - 1, step))
    if shifts <= _MOST_SHIFTS:
        parts = [lax.slice_in_dim(rows, i, i + count, axis=at) for i in range(shifts)]
        x = lax.concatenate(parts, at + 1)
    else:
        x = jnp.swapaxes(
            lax.slice_in_dim(_skewed(rows, at, shifts, 1), 0, count, axis=at + 1), at, at + 1
        )
        x = lax.collapse(x, at + 1, at + 3)
    return lax.slice_in_dim(x, 0, width, axis=at + 1)


def _skewed(x: jax.Array, at: int, copies: int, step: int) -> jax.Array:
    """Stacks `copies` of axis `at`, each shifted `step` further, by a broadcast and a reshape."""
    repeated = jnp.broadcast_to(jnp.expand_dims(x, at), (*x.shape[:at], copies, *x.shape[at:]))
    return _refolded(lax.collapse(repeated, at, at + 2), at, (copies, x.shape[at] + step))


def _refolded(x: jax.Array, at: int, shape: Shape) -> jax.Array:
    """Reshapes axis `at` to `shape`, padding its end with elements that are sliced away later."""
    if missing := math.prod(shape) - x.shape[at]:
        padding = [(0, missing if axis == at else 0, 0) for axis in range(x.ndim)]
        x = lax.pad(x, np.zeros((), x.dtype), padding)
    return lax.reshape(x, (*x.shape[:at], *shape, *x.shape[at + 1 :]))
