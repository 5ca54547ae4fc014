"""Media that are read a box (a slice on each axis) at a time: array-likes, and views of media."""

import abc
import itertools
import math
import operator
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray, Shape, is_integer, narrow_into
from accelbuf.errors import DTypeError, LayoutError
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import CHUNK, Medium, Sequential, chunks, in_core_order, inside
from accelbuf.sizes import MiB
from accelbuf.tensor_type import Box

MOST_KEPT = 256 * MiB  # cap on the bytes of partly read chunks that are cached for the next read
_SMALLEST_READ = MiB  # bytes; for smaller reads, the library's overhead outweighs decoding
_LARGEST_BATCH = 2 * CHUNK

_THREAD_SAFE = frozenset({"accelbuf", "tensorstore", "zarr"})
_foreign = threading.RLock()


class Boxed(Sequential):
    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(dtype)
        self.shape, self.whole = shape, Layout.dense(shape)

    @abc.abstractmethod
    def fill(self, box: Box, out: HostArray) -> None:
        """Copies the box, which has a start and a stop on every axis, into `out`."""

    def read(self, layout: Layout, out: HostArray) -> None:
        box = self.box_of(layout) if layout.size else None
        if box is None:
            return super().read(layout, out)
        units: Any = [None if part.stop - part.start == 1 else slice(None) for part in box]
        self.fill(box, in_core_order(layout, out)[(*units, ...)])

    def read_run(self, start: int, out: HostArray) -> None:
        for run in self.whole.runs(start, start + out.size):
            self.read(run, out[: run.size].reshape(run.shape))
            out = out[run.size :]

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        for at in np.argsort(rows).tolist():  # in order, as neighbouring rows share chunks
            self.read(layout.narrowed(0, int(rows[at]), 1), out[at : at + 1])

    def box_of(self, layout: Layout) -> Box | None:
        """The box that holds just the elements of `layout`, if there is one."""
        sizes, box = {stride: size for size, stride in layout.core()}, []
        for size, stride in self.whole.axes:
            start = layout.first // stride % size
            box.append(slice(start, min(size, start + (sizes.get(stride, 1) if size > 1 else 1))))
        return tuple(box) if math.prod(extent(tuple(box))) == layout.size else None


class Viewed(Boxed):
    """A view of another medium, as an array of its own."""

    def __init__(self, source: Medium, layout: Layout, dtype: np.dtype[Any]) -> None:
        super().__init__(layout.shape, dtype)
        self.source, self.layout, self.file_ratio = source, layout, source.file_ratio
        self.files = source.files

    def fill(self, box: Box, out: HostArray) -> None:
        self.source.read(self.layout.indexed(box), out)


class Sliced(Boxed):
    """A caller's array or array-like as `dtype`, converted as it is read.

    A source that is stored in chunks is asked only for whole ones. What a read leaves of them is
    kept for the next, within `most_kept` bytes, so that a pass decodes each chunk once.
    """

    def __init__(self, source: Any, dtype: np.dtype[Any], what: str, most_kept: int = 0) -> None:
        super().__init__(shape_of(source, what), dtype)
        self._source, self._what, self._tile = source, what, tile_of(source, _SMALLEST_READ)
        self._is_integral = is_integer(np.dtype(dtype_of(source)))
        self.on_disk = not isinstance(source, np.ndarray) or isinstance(source, np.memmap)
        self._most_kept = min(max(most_kept, 2 * CHUNK), MOST_KEPT)
        self._kept: OrderedDict[Shape, tuple[HostArray, int]] = OrderedDict()  # with unread counts
        self._lock = threading.Lock()  # a cut call's threads read too
        self._width = _width(source)

    def fill(self, box: Box, out: HostArray) -> None:
        with self._lock:
            if self._tile is None:
                for part in chunks(self.shape, self._width, box):
                    self._fetch(part, inside(out, within(part, box)))
                return
            for part in self._batches(self._tile, box):
                self._fetch(part, inside(out, within(part, box)))
            for tile in tiles(self.shape, self._tile, box):
                if (part := overlap(tile, box)) != tile:
                    target = inside(out, within(part, box))
                    np.copyto(target, inside(self._partly(tile, target.size), within(part, tile)))

    def _batches(self, tile: Shape, box: Box) -> Iterator[Box]:
        """Boxes of several tiles that lie wholly in `box`. Zarr decodes each in parallel."""
        lines = [
            range(-(-part.start // n) * n, size if part.stop == size else part.stop // n * n)
            for size, n, part in zip(self.shape, tile, box, strict=True)
        ]
        if not all(lines):
            return iter(())
        batch = _grown(tile, tuple(map(len, lines)), _LARGEST_BATCH // self._width)
        return itertools.product(
            *(
                [slice(at, min(at + n, line.stop)) for at in line[::n]]
                for line, n in zip(lines, batch, strict=True)
            )
        )

    def _partly(self, tile: Box, count: int) -> HostArray:
        """Returns a tile of which `count` elements are needed, and caches it if more are unread."""
        corner = tuple(part.start for part in tile)
        if corner in self._kept:
            values, unread = self._kept.pop(corner)
        else:
            values = np.empty(extent(tile), self.dtype)
            unread = values.size
            self._fetch(tile, values)
        if unread > count:
            used = sum(kept.nbytes for kept, _ in self._kept.values()) + values.nbytes
            while self._kept and used > self._most_kept:
                used -= self._kept.popitem(last=False)[1][0].nbytes
            self._kept[corner] = values, unread - count
        return values

    def _fetch(self, box: Box, out: HostArray) -> None:
        with alone(self._source):
            found = self._source[box[0] if len(box) == 1 else box]
            values = np.asarray(found)  # a lazy slice is read only now
        if np.ma.is_masked(found):
            raise DTypeError(
                f"{self._what} has masked values, whose mask would be lost. Fill them."
            )
        if values.shape != out.shape:
            raise DTypeError(
                f"{self._what} is a {type(self._source).__name__}, whose slices are not dense "
                "arrays. Convert it first, for example with toarray()."
            )
        if self._is_integral and not is_integer(values.dtype) and values.dtype.kind != "b":
            raise DTypeError(
                f"{self._what} says that it holds integers, but a slice of it is {values.dtype}. "
                "Convert it to floats first."
            )
        narrow_into(out, values, self._what)


def alone(source: Any) -> AbstractContextManager[Any]:
    """Surrounds every use of another library's array, so that no two threads are inside at once.

    netCDF's C library is not thread-safe even across files, and releases the GIL. Any array that
    is not known to be safe may be a wrapper around it.
    """
    library = type(source).__module__.partition(".")[0]
    return nullcontext() if isinstance(source, np.ndarray) or library in _THREAD_SAFE else _foreign


def dtype_of(source: Any) -> np.dtype[Any] | None:
    """The dtype of `source`'s slices. netCDF4 and nibabel declare integers, but return floats."""
    declared = declared_dtype(source)
    if declared is None or not is_integer(declared) or isinstance(source, np.ndarray | np.generic):
        return declared
    # An empty slice reads no data. If it raises, a real read will report the problem later.
    with alone(source), suppress(Exception):
        empty = (slice(0, 0),) * len(source.shape)
        return declared_dtype(source[empty[0] if len(empty) == 1 else empty]) or declared
    return declared


def declared_dtype(source: Any) -> np.dtype[Any] | None:
    """`source.dtype` as a NumPy dtype. None if it is missing or cannot be converted."""
    given = getattr(source, "dtype", None)
    try:
        return None if given is None else np.dtype(getattr(given, "numpy_dtype", given))
    except (TypeError, ValueError):
        return None


def shape_of(source: Any, what: str) -> Shape:
    try:
        with alone(source):
            return tuple(map(operator.index, source.shape))
    except TypeError:
        raise LayoutError(
            f"{what} has shape {source.shape}, which is not known in full. For a Dask array, call "
            "compute_chunk_sizes() first."
        ) from None


def _width(source: Any) -> int:
    with alone(source):
        return np.dtype(declared_dtype(source)).itemsize


def tile_of(source: Any, nbytes: int, *, writing: bool = False) -> Shape | None:
    """The shape of as many of the source's own chunks as fit `nbytes`, and of at least one."""
    with alone(source):
        return _tile_of(source, nbytes, writing=writing)


def _tile_of(source: Any, nbytes: int, *, writing: bool) -> Shape | None:
    shape = tuple(source.shape)
    encoding = getattr(source, "encoding", None)  # xarray keeps its file's chunks there
    stored = encoding if isinstance(encoding, dict) else {}
    candidates = [getattr(source, "shards", None) if writing else None]
    candidates += [getattr(source, "chunks", None), stored.get("chunks"), stored.get("chunksizes")]
    layout = getattr(source, "chunk_layout", None)  # TensorStore's
    candidates.append(layout and (layout.write_chunk if writing else layout.read_chunk).shape)
    own = next((c for c in candidates if isinstance(c, tuple | list) and len(c) == len(shape)), ())
    if not own or not all(own) or 0 in shape:
        return None
    sizes = [max(c) if isinstance(c, tuple) else c for c in own]  # Dask lists every chunk
    return _grown(tuple(map(int, sizes)), shape, nbytes // _width(source))


def _grown(tile: Shape, shape: Shape, most: int) -> Shape:
    """A multiple of `tile`, grown last axis first, within `shape` and up to `most` elements."""
    sizes = list(map(min, tile, shape))
    for axis in reversed(range(len(sizes))):
        sizes[axis] = min(sizes[axis] * max(most // math.prod(sizes), 1), shape[axis])
    return tuple(sizes)


def tiles(shape: Shape, tile: Shape, box: Box) -> Iterator[Box]:
    """The tiles of an array that touch `box`, in row-major order."""
    lines = [
        [slice(at, min(at + n, size)) for at in range(part.start // n * n, part.stop, n)]
        for size, n, part in zip(shape, tile, box, strict=True)
    ]
    return itertools.product(*lines)


def extent(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def overlap(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def within(part: Box, box: Box) -> Box:
    pairs = zip(part, box, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
