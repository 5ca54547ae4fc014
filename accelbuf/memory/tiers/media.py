"""Copies of a storage off the device. Each is a flat run of raw elements, read through layouts."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray, Shape
from accelbuf.layout.strided import Axis, Layout, merged, span_of
from accelbuf.sizes import KiB, MiB
from accelbuf.tensor_type import Box, TensorType

CHUNK = 4 * MiB  # the most bytes that a strided or converting transfer holds at once
_GAP = 8 * KiB  # reading through a gap of this many bytes costs about as much as a system call
_ROW_GAP = 64 * KiB  # reading through this gap costs about as much as reading one row separately

Fill = Callable[[Box, HostArray], None]
"""Copies a box of some raw array into the contiguous array given."""


class Medium(abc.ABC):
    writable = False  # true of the pool's own copies; never of a caller's file or array
    fleeting = False  # valid only until the storage has another copy
    on_disk = False
    file_ratio = 1.0  # bytes read from the file for each byte returned, if the medium converts
    files: frozenset[Hashable] = frozenset()  # the users' files that it reads; see `file_identity`
    array: jax.Array | HostArray | None = None  # the whole copy, if JAX can upload it directly

    @property
    def is_users_file(self) -> bool:
        return False

    @abc.abstractmethod
    def read(self, layout: Layout, out: HostArray) -> None:
        """Copies the elements of `layout` into `out`, which has its shape."""

    def read_box(self, whole: Layout, box: Box, out: HostArray) -> None:
        self.read(whole if out.shape == whole.shape else whole.indexed(box), out)

    def view(self, layout: Layout) -> HostArray | None:
        """A NumPy view of `layout` for reading, with no copy. None if the medium has none."""
        return None

    def writable_view(self, layout: Layout) -> HostArray | None:
        return None

    def page_locked(self, layout: Layout, type: TensorType) -> jax.Array | None:
        """The page-locked array of `type` that holds exactly `layout`, if the medium has one."""
        return None

    def write(self, layout: Layout, values: HostArray) -> None:
        raise NotImplementedError

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        """Gathers `rows` of `layout` into `out`. Rows that lie close together share one read."""
        width, order = max(out[:1].nbytes, 1), np.argsort(rows)
        chunk = rows[order] // max(CHUNK // width, 1)
        for group in np.split(order, np.flatnonzero(np.diff(chunk)) + 1) if len(rows) else ():
            first, count = int(rows[group[0]]), int(rows[group[-1]] - rows[group[0]]) + 1
            if len(group) > 1 and (count - len(group)) * width <= len(group) * _ROW_GAP:
                block = self.get(layout.narrowed(0, first, count), out.dtype)
                out[group] = block[rows[group] - first]
            else:
                for at in group.tolist():
                    self.read(layout.narrowed(0, int(rows[at]), 1), out[at : at + 1])

    def write_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        for at, row in enumerate(rows.tolist()):
            self.write(layout.narrowed(0, row, 1), values[at : at + 1])

    def patch_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        """`write_rows`, for a caller who knows that no upload is reading this copy."""
        self.write_rows(layout, rows, values)

    def get(self, layout: Layout, dtype: np.dtype[Any], rows: HostArray | None = None) -> HostArray:
        """Reads `layout`, or those `rows` of it, into a new array of the medium's own `dtype`."""
        out = np.empty(selected_shape(layout, rows), dtype)
        if rows is None:
            self.read(layout, out)
        else:
            self.read_rows(layout, rows, out)
        return out

    def put(self, layout: Layout, values: HostArray, rows: HostArray | None) -> None:
        """Writes `values` to `layout`, or to those `rows` of it."""
        if rows is None:
            self.write(layout, values)
        else:
            self.write_rows(layout, rows, values)

    def uncache(self, start: int, count: int) -> None:  # noqa: B027 (only a file has a cache)
        """Drops these elements from the kernel's page cache, once the host tier has a copy."""

    def release(self, *, reuse: bool) -> None:  # noqa: B027 (a borrowed copy has nothing to return)
        """Frees the medium's memory or disk space. Called under the pool's lock, so does no I/O."""


class Source(Medium):
    """The values that a new storage starts from."""

    fleeting = True

    def __init__(self, fill: Fill, array: jax.Array | None = None) -> None:
        self._fill, self.array = fill, array

    @staticmethod
    def of(values: HostArray | jax.Array) -> "Source":
        if isinstance(values, np.ndarray):
            return Source(lambda box, out: np.copyto(out, inside(values, box)))
        handle = functools.cache(lambda: backend.second_handle(values))
        return Source(lambda box, out: np.copyto(out, part_of(handle(), box)), values)

    @staticmethod
    def reading(medium: Medium, whole: Layout) -> "Source":
        return Source(functools.partial(medium.read_box, whole))

    def read(self, layout: Layout, out: HostArray) -> None:
        raise NotImplementedError

    def read_box(self, whole: Layout, box: Box, out: HostArray) -> None:
        self._fill(box, out)


class InMemory(Medium):
    def __init__(self, flat: HostArray) -> None:
        self.flat = flat

    def view(self, layout: Layout) -> HostArray:
        return layout.over(self.flat)

    writable_view = view

    def read(self, layout: Layout, out: HostArray) -> None:
        np.copyto(out, layout.over(self.flat))

    def write(self, layout: Layout, values: HostArray) -> None:
        np.copyto(layout.over(self.flat), values)

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        out[...] = layout.over(self.flat)[rows]

    def write_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        layout.over(self.flat)[rows] = values


class Shifted(Medium):
    """A read-only view of a medium on disk, from element `start` on."""

    on_disk = True

    def __init__(self, source: Medium, start: int) -> None:
        self._source, self._start = source, start

    def read(self, layout: Layout, out: HostArray) -> None:
        self._source.read(Layout(layout.shape, layout.strides, layout.offset + self._start), out)

    def uncache(self, start: int, count: int) -> None:
        self._source.uncache(self._start + start, count)


class Sequential(Medium):
    """A medium that moves only contiguous runs, as a file does."""

    on_disk = True

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    @property
    def is_users_file(self) -> bool:
        return not self.writable

    @abc.abstractmethod
    def read_run(self, start: int, out: HostArray) -> None:
        """Fills the flat, contiguous `out` from element `start` on."""

    def write_run(self, start: int, values: HostArray) -> None:
        raise NotImplementedError

    def read(self, layout: Layout, out: HostArray) -> None:
        if not layout.size:
            return
        if out.flags.c_contiguous and layout == Layout.dense(out.shape, layout.offset):
            self.read_run(layout.offset, out.reshape(-1))
            return
        needed, view = layout.compacted()
        if needed.size < layout.size:
            np.copyto(out, view.over(self.get(needed, self.dtype).reshape(-1)))
            return
        for start, axes, part in _spans(layout.first, layout.core(), in_core_order(layout, out)):
            if axes is None:
                self.read_run(start, part.reshape(-1))
            else:
                span = np.empty(span_of(axes), self.dtype)
                self.read_run(start, span)
                np.copyto(part, Layout.of(axes).over(span))

    def write(self, layout: Layout, values: HostArray) -> None:
        if not layout.size:
            return
        ordered = in_core_order(layout, values)
        for start, axes, part in _spans(layout.first, layout.core(), ordered):
            if axes is None:
                self.write_run(start, part.reshape(-1))
            else:
                span = np.empty(span_of(axes), self.dtype)
                if span.size > part.size:
                    self.read_run(start, span)
                np.copyto(Layout.of(axes).over(span), part)
                self.write_run(start, span)


def selected_shape(layout: Layout, rows: HostArray | None) -> Shape:
    return layout.shape if rows is None else (rows.size, *layout.shape[1:])


def chunks(shape: Shape, itemsize: int, box: Box = ()) -> Iterator[Box]:
    """Boxes of at most `CHUNK` bytes that cover `box` of an array, in row-major order."""
    ranges = _ranges(shape, box)
    sizes = list(map(len, ranges))
    whole = tuple(slice(r.start, r.stop) for r in ranges)
    if math.prod(sizes) * itemsize <= CHUNK:
        yield whole
        return
    axis = next(i for i in range(len(sizes)) if math.prod(sizes[i + 1 :]) * itemsize <= CHUNK)
    step = CHUNK // (math.prod(sizes[axis + 1 :]) * itemsize)
    for outer in itertools.product(*ranges[:axis]):
        for start in ranges[axis][::step]:
            part = slice(start, min(start + step, ranges[axis].stop))
            yield (*(slice(i, i + 1) for i in outer), part, *whole[axis + 1 :])


def _ranges(shape: Shape, box: Box) -> list[range]:
    padded = box + (slice(None),) * (len(shape) - len(box))
    return [range(size)[part] for size, part in zip(shape, padded, strict=True)]


def inside(array: HostArray, box: Box) -> HostArray:
    """The view `array[box]`, which stays an array even if it has no axes."""
    index: Any = (*box, ...)
    view: HostArray = array[index]
    return view


def part_of(array: jax.Array, box: Box) -> HostArray:
    """Reads a box of `array`, from one local shard if possible, as others may be remote.

    JAX leaves a host copy on `array`, so give it a `second_handle` of one that will live on.
    """
    wanted = _ranges(array.shape, box)
    for shard in array.addressable_shards:
        pairs = list(zip(wanted, _ranges(array.shape, shard.index), strict=True))
        if all(held.start <= want.start and want.stop <= held.stop for want, held in pairs):
            part = tuple(slice(w.start - held.start, w.stop - held.start) for w, held in pairs)
            return inside(np.asarray(shard.data), part)
    return inside(np.asarray(array), box)


def in_core_order(layout: Layout, array: HostArray) -> HostArray:
    """A view of `array`, which has `layout`'s shape, with axes in `layout.core()`'s order."""
    order = layout.order()
    index = [
        slice(None, None, -1 if stride < 0 else 1) if axis in order else 0
        for axis, stride in enumerate(layout.strides)
    ]
    return array[(*index, ...)].transpose([sorted(order).index(axis) for axis in order])


def _spans(
    start: int, axes: list[Axis], array: HostArray
) -> Iterator[tuple[int, list[Axis] | None, HostArray]]:
    """Divides a strided transfer into contiguous runs (axes None) and short spans with gaps."""
    runs = merged(axes)
    contiguous = not runs or runs == [Axis(array.size, 1)]
    if contiguous and array.flags.c_contiguous:
        yield start, None, array
        return
    span = span_of(axes) * array.itemsize
    count = array.size // (runs[-1].size if runs[-1].stride == 1 else 1)
    if span <= CHUNK and span - array.nbytes <= (count - 1) * _GAP:
        yield start, axes, array
        return
    (size, stride), inner = axes[0], axes[1:]
    step = CHUNK // (stride * array.itemsize)
    if step > 1 and span > CHUNK and step < size:
        for at in range(0, size, step):
            part = array[at : at + step]
            yield from _spans(start + at * stride, [Axis(len(part), stride), *inner], part)
    else:
        for at in range(size):
            yield from _spans(start + at * stride, inner, array[at, ...])
