"""Where a view's elements lie in its storage. All figures count elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accelbuf.dtypes import HostArray, Shape
from accelbuf.errors import BadIndexError, LayoutError

_MOST_ELEMENTS = 2**59  # so that the byte count fits an int64 even for 16-byte elements


class Axis(NamedTuple):
    size: int
    stride: int


def integers(values: Any, what: str) -> Shape:
    """One integer or several, as a tuple."""
    try:
        several = isinstance(values, Iterable) and getattr(values, "ndim", None) != 0
        return tuple(map(operator.index, values if several else [values]))
    except TypeError:
        raise LayoutError(f"{what} must be integers, not {values!r}.") from None


def has_too_many_elements(shape: Iterable[int]) -> bool:
    return math.prod(filter(None, shape)) >= _MOST_ELEMENTS


def checked_shape(shape: Any) -> Shape:
    sizes = integers(shape, "A shape")
    if min(sizes, default=0) < 0:
        raise LayoutError(f"Shape {sizes} has a negative size.")
    if has_too_many_elements(sizes):
        raise LayoutError(f"Shape {sizes} has too many elements to address.")
    return sizes


def span_of(axes: Iterable[Axis]) -> int:
    """The distance from the first element to the last, both included."""
    return 1 + sum((size - 1) * abs(stride) for size, stride in axes)


@dataclass(frozen=True, slots=True)
class Layout:
    """Element `i` of the view is element `offset + dot(i, strides)` of the flat storage."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> Layout:
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= max(size, 1)
        return Layout(shape, tuple(reversed(strides)), offset)

    @staticmethod
    def of(axes: Iterable[Axis], offset: int = 0) -> Layout:
        pairs = tuple(axes)
        return Layout(tuple(a.size for a in pairs), tuple(a.stride for a in pairs), offset)

    @staticmethod
    def checked(shape: Any, strides: Any, offset: Any, storage_size: int) -> Layout:
        """A layout from a caller's figures, which must stay inside the storage."""
        layout = Layout(
            checked_shape(shape), integers(strides, "Strides"), integers([offset], "An offset")[0]
        )
        if len(layout.shape) != len(layout.strides):
            raise LayoutError(f"Shape {layout.shape} needs one stride an axis: {layout.strides}.")
        first, end = layout.offset, layout.offset
        if layout.size:
            first, end = layout.first, layout.first + span_of(layout.axes)
        widest = max(map(abs, layout.strides), default=0)
        if first < 0 or end > storage_size or widest >= _MOST_ELEMENTS:
            raise LayoutError(
                f"Shape {layout.shape} with strides {layout.strides} at offset {layout.offset} is "
                f"out of bounds: it reaches elements {first} to {end - 1} of a storage of "
                f"{storage_size}. Strides and offsets count elements, not bytes."
            )
        return layout

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> list[Axis]:
        return list(map(Axis, self.shape, self.strides))

    @property
    def first(self) -> int:
        """The lowest position that the view touches."""
        return self.offset + sum((size - 1) * stride for size, stride in self.axes if stride < 0)

    def order(self) -> list[int]:
        """The axes with a length over 1 and a stride other than 0, largest stride first."""
        moving = [i for i, (size, stride) in enumerate(self.axes) if size > 1 and stride]
        return sorted(moving, key=lambda i: -abs(self.strides[i]))

    def core(self) -> list[Axis]:
        """The view's axes in storage order, with positive strides and no broadcast or unit axes."""
        return [Axis(self.shape[i], abs(self.strides[i])) for i in self.order()]

    def overlaps(self) -> bool:
        """Whether two elements of the view are one element of the storage."""
        core = self.core()
        if not self.size:
            return False
        if self.size > min(span_of(core), math.prod(axis.size for axis in core)):
            return True
        while core and core[0].stride >= span_of(core[1:]):
            del core[0]
        if not core:
            return False
        positions = Layout.of(core).positions()  # axes interleave, so list every position
        return np.unique(positions).size < positions.size

    def positions(self) -> HostArray:
        grid = np.full((), self.offset, np.int64)
        for size, stride in self.axes:
            grid = grid[..., None] + np.arange(size) * stride
        return grid

    def compacted(self) -> tuple[Layout, Layout]:
        """The elements that the view needs, and the view as a layout over a dense copy of them."""
        kept: list[Axis] = []  # innermost first
        strides, pitch, offset = [0] * len(self.shape), 1, 0
        for i in reversed(self.order()):
            size, stride = self.shape[i], abs(self.strides[i])
            inner = kept[-1] if kept else None
            if inner and stride % inner.stride == 0 and stride < inner.size * inner.stride:
                step = stride // inner.stride  # overlapping windows share their elements
                kept[-1] = Axis(inner.size + (size - 1) * step, inner.stride)
            else:
                step, pitch = 1, pitch * (inner.size if inner else 1)
                kept.append(Axis(size, stride))
            strides[i] = step * pitch if self.strides[i] > 0 else -step * pitch
            offset -= min(0, strides[i] * (size - 1))
        return Layout.of(reversed(kept), self.first), Layout(self.shape, tuple(strides), offset)

    def over(self, flat: HostArray) -> HostArray:
        """Applies this layout to a flat NumPy array, giving a view of it."""
        if not self.size:
            return np.empty(self.shape, flat.dtype)
        width = flat.itemsize
        strides = [stride * width if size > 1 else 0 for size, stride in self.axes]
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.offset * width, strides)

    def narrowed(self, axis: int, start: int, size: int) -> Layout:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Layout(shape, self.strides, self.offset + start * self.strides[axis])

    def runs(self, start: int, end: int) -> list[Layout]:
        """Views that cover row-major elements `start` to `end` in order, at most two an axis."""
        if start >= end or not self.shape:
            return [self] * (start < end)
        row = self.size // self.shape[0]
        first, last = -(-start // row), end // row  # the rows that the range covers in full
        if first > last:
            return self.indexed(last).runs(start % row, end % row)
        head = self.indexed(first - 1).runs(start % row, row) if start % row else []
        tail = self.indexed(last).runs(0, end % row) if end % row else []
        return head + [self.narrowed(0, first, last - first)] * (first < last) + tail

    def indexed(self, index: Any) -> Layout:
        """The layout after NumPy's basic indexing: integers, slices, `...` and None."""
        items = index if isinstance(index, tuple) else (index,)
        used = sum(item is not None and item is not ... for item in items)
        if used > len(self.shape):
            raise BadIndexError(f"Too many indices: {used} for shape {self.shape}.")
        if sum(item is ... for item in items) > 1:
            raise BadIndexError("An index can have only one ellipsis ('...').")
        source, axes, offset, at = self.axes, [], self.offset, 0
        for item in items:
            if item is None:
                axes.append(Axis(1, 0))
            elif item is ...:
                axes += source[at : at + len(source) - used]
                at += len(source) - used
            else:
                size, stride = source[at]
                if isinstance(item, slice):
                    chosen = _range(item, size)
                    step = chosen.step if len(chosen) > 1 or abs(chosen.step) <= size else 1
                    axes.append(Axis(len(chosen), stride * step))
                    offset += chosen.start * stride if chosen else 0
                else:
                    offset += _position(item, size, at) * stride
                at += 1
        return Layout.of(axes + source[at:], offset)

    def transposed(self, axes: Shape | None) -> Layout:
        rank = len(self.shape)
        order = range(rank)[::-1] if axes is None else [self._axis(axis) for axis in axes]
        if sorted(order) != list(range(rank)):
            raise LayoutError(f"Axes {axes} are not a permutation of shape {self.shape}'s.")
        source = self.axes
        return Layout.of((source[i] for i in order), self.offset)

    def broadcast(self, shape: Any) -> Layout:
        target = checked_shape(shape)
        source = [Axis(1, 0)] * (len(target) - len(self.shape)) + self.axes
        if len(source) > len(target) or any(
            axis.size not in (1, size) for axis, size in zip(source, target, strict=True)
        ):
            raise LayoutError(f"Shape {self.shape} does not broadcast to {target}.")
        return Layout(target, tuple(a.stride if a.size != 1 else 0 for a in source), self.offset)

    def windowed(self, size: int, axis: int, step: int) -> Layout:
        """The layout of sliding windows along `axis`. A new last axis runs through each window."""
        size, axis, step = integers((size, axis, step), "A window's size, axis and step")
        axes, at = self.axes, self._axis(axis)
        length, stride = axes[at]
        if not 0 <= size <= length or step < 1:
            raise LayoutError(
                f"Windows of {size} with step {step} do not fit axis {axis} of shape {self.shape}. "
                f"The size must be from 0 to {length}, and the step at least 1."
            )
        axes[at] = Axis((length - size) // step + 1, stride * min(step, length + 1))
        layout = Layout.of([*axes, Axis(size, stride)], self.offset)
        checked_shape(layout.shape)
        return layout

    def resolved(self, shape: Any) -> Shape:
        """`shape` with its -1 worked out. It must have as many elements as the view."""
        sizes = integers(shape, "A shape")
        known = math.prod(size for size in sizes if size != -1)
        target = sizes
        if sizes.count(-1) == 1 and known > 0:
            target = tuple(self.size // known if size == -1 else size for size in sizes)
        if min(target, default=0) < 0 or math.prod(target) != self.size:
            raise LayoutError(f"Cannot reshape {self.shape}, {self.size} elements, to {sizes}.")
        return checked_shape(target)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in row-major order as `shape`, if strides can express that."""
        if shape == self.shape:
            return self
        if self.size <= 1:
            return Layout.dense(shape, self.offset)
        runs = merged(axis for axis in self.axes if axis.size > 1)
        strides, (left, stride) = [], runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise LayoutError(f"Axis {axis} is out of range for shape {self.shape}.")
        return axis % len(self.shape)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Merges adjacent axes that together step through the storage as one axis would."""
    runs: list[Axis] = []
    for size, stride in axes:
        if runs and runs[-1].stride == size * stride:
            runs[-1] = Axis(runs[-1].size * size, stride)
        else:
            runs.append(Axis(size, stride))
    return runs


def _range(item: slice, size: int) -> range:
    try:
        return range(size)[item]
    except TypeError as error:
        raise BadIndexError(f"Bad slice {item}: {error}.") from None
    except ValueError as error:
        raise LayoutError(f"Bad slice {item}: {error}.") from None


def _position(item: Any, size: int, axis: int) -> int:
    try:
        position = None if isinstance(item, bool | np.bool_) else operator.index(item)
    except TypeError:
        position = None
    if position is None:
        raise BadIndexError(
            f"A buffer cannot be indexed by {type(item).__name__} here. It takes integers, slices, "
            "'...' and None, or one integer array of rows. Do other indexing inside ab.jit."
        )
    if not -size <= position < size:
        raise BadIndexError(f"Index {position} is out of bounds for axis {axis} with size {size}.")
    return position % size
