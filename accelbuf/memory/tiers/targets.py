"""Media through which a result is written, part by part, to where its caller wants it."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accelbuf.dtypes import HostArray, Shape, canonical, narrow, narrow_into
from accelbuf.errors import DTypeError, LayoutError, UsageError
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.boxed import (
    Boxed,
    alone,
    declared_dtype,
    dtype_of,
    extent,
    overlap,
    shape_of,
    tile_of,
    tiles,
    within,
)
from accelbuf.memory.tiers.files import read_at, uncache, write_at
from accelbuf.memory.tiers.media import CHUNK, Sequential, chunks, inside
from accelbuf.sizes import MiB
from accelbuf.tensor_type import Box

_MOST_WAITING = 128 * MiB


class FileTarget(Sequential):
    """A result written to an open file, as dtype `stored`. Its disk space is claimed at once."""

    writable = True

    def __init__(
        self, descriptor: int, position: int, size: int, dtype: np.dtype[Any], stored: np.dtype[Any]
    ) -> None:
        super().__init__(dtype)
        self._descriptor, self._position, self._stored = descriptor, position, stored
        os.ftruncate(descriptor, end := position + size * stored.itemsize)
        if sys.platform == "linux":
            os.posix_fallocate(descriptor, 0, end)

    def read_run(self, start: int, out: HostArray) -> None:
        stored = np.empty(out.size, self._stored)
        read_at(self._descriptor, self._position + start * stored.itemsize, stored, "A result")
        out[...] = stored

    def write_run(self, start: int, values: HostArray) -> None:
        stored = values.astype(self._stored, copy=False)
        write_at(self._descriptor, position := self._position + start * stored.itemsize, stored)
        if stored.nbytes >= MiB:  # start write-back, so that the final `fsync` has little to do
            uncache(self._descriptor, position, stored.nbytes)


class ArrayTarget(Boxed):
    """Writes to a caller's array-like. Partial chunks are buffered, so each is written once."""

    writable = True

    def __init__(self, target: Any, shape: Shape, dtype: np.dtype[Any], what: str) -> None:
        super().__init__(shape, dtype)
        with alone(target):
            is_array = hasattr(target, "shape") and declared_dtype(target) is not None
        if not (is_array and hasattr(target, "__setitem__")) or isinstance(target, jax.Array):
            raise UsageError(
                f"{what} is a {type(target).__name__}. Give a NumPy array or a writable "
                "array-like, such as a memmap or an HDF5 or Zarr array."
            )
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise UsageError(f"{what} is read-only. Open a memmap with mode 'r+' or 'w+'.")
        if (own := shape_of(target, what)) != shape:
            raise LayoutError(f"{what} has shape {own}, but the values have {shape}.")
        with alone(target):
            self._target, self._stored = target, np.dtype(dtype_of(target))
        canonical(self._stored)  # raises for a dtype that is not numeric
        narrow(np.empty(0, dtype), self._stored, f"The value for {what}")  # rejects complex to real
        self._tile = tile_of(target, 2 * CHUNK, writing=True)
        self._waiting: dict[Shape, tuple[HostArray, int]] = {}  # corner: (values, number missing)
        self._crowded_out: set[Shape] = set()

    def boxes(self) -> list[Box]:
        """Boxes that cover the array on chunk boundaries, so that no write has to be buffered."""
        if 0 in self.shape:
            return []
        if self._tile is None:
            return list(chunks(self.shape, self._stored.itemsize))
        return list(tiles(self.shape, self._tile, tuple(slice(0, size) for size in self.shape)))

    def check_fits(self, read: Callable[[Box], HostArray]) -> None:
        """Raises before any write if the values from `read` do not fit the target's dtype."""
        for box in () if np.can_cast(self.dtype, self._stored) else self.boxes():
            narrow(read(box), self._stored, "The result")

    def fill(self, box: Box, out: HostArray) -> None:
        raise DTypeError("A result cannot be read back from an array-like.")

    def write(self, layout: Layout, values: HostArray) -> None:
        if layout.size:
            box = self.box_of(layout)
            assert box is not None  # a tile is always a plain slice of the whole result
            self.write_box(box, values.reshape(extent(box)))

    def write_box(self, box: Box, values: HostArray) -> None:
        if self._tile is None:
            for part in chunks(self.shape, self._stored.itemsize, box):
                self._store(part, inside(values, within(part, box)))
            return
        for tile in tiles(self.shape, self._tile, box):
            part = overlap(tile, box)
            self._add(tile, part, inside(values, within(part, box)))

    def _add(self, tile: Box, part: Box, values: HostArray) -> None:
        corner, size = tuple(each.start for each in tile), math.prod(extent(tile))
        if corner not in self._waiting:
            is_full = sum(kept.nbytes for kept, _ in self._waiting.values()) >= _MOST_WAITING
            if part == tile or is_full or corner in self._crowded_out:
                self._crowded_out.add(corner)
                return self._store(part, values)
            self._waiting[corner] = np.empty(extent(tile), values.dtype), size
        kept, lacking = self._waiting.pop(corner)
        np.copyto(inside(kept, within(part, tile)), values)
        if lacking == values.size:
            return self._store(tile, kept)
        self._waiting[corner] = kept, lacking - values.size

    def _store(self, box: Box, values: HostArray) -> None:
        part = values if values.dtype == self._stored else np.empty(values.shape, self._stored)
        if part is not values:
            narrow_into(part, values, "The result")
        with alone(self._target):
            self._target[box[0] if len(box) == 1 else box] = part
