"""Media that quantise or dequantise another medium's blocks as they are read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.layout import blocks
from accelbuf.memory.tiers.boxed import MOST_KEPT
from accelbuf.memory.tiers.media import CHUNK, Sequential

_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


class Recoded(Sequential):
    """A medium in which `recode` turns each `taken` source elements into `given` of `dtype`."""

    def __init__(
        self,
        source: Sequential,
        dtype: np.dtype[Any],
        taken: int,
        given: int,
        recode: Callable[[HostArray], Any],
    ) -> None:
        super().__init__(dtype)
        self._source, self._taken, self._given, self._recode = source, taken, given, recode
        ratio = taken * source.dtype.itemsize / (given * dtype.itemsize)
        self.file_ratio, self.files = source.file_ratio * ratio, source.files

    def read_run(self, start: int, out: HostArray) -> None:
        widest = max(self._taken * self._source.dtype.itemsize, self._given * self.dtype.itemsize)
        step = CHUNK // widest * self._given
        for at in range(0, out.size, step):
            part = out[at : at + step]
            first, skipped = divmod(start + at, self._given)
            count = -(-(skipped + part.size) // self._given)
            rows = np.empty((count, self._taken), self._source.dtype)
            self._source.read_run(first * self._taken, rows.reshape(-1))
            part[...] = self._recode(rows).reshape(-1)[skipped : skipped + part.size]


class ReadAhead(Sequential):
    """Buffers large reads, for one pass over a transposed tensor: any part spans all its file."""

    def __init__(self, source: Sequential, size: int, room: int) -> None:
        super().__init__(source.dtype)
        self._source, self._size = source, size
        self._count = min(max(room, 4 * CHUNK), MOST_KEPT) // source.dtype.itemsize
        self._start, self._held = 0, np.empty(0, source.dtype)

    def read_run(self, start: int, out: HostArray) -> None:
        while out.size:
            if not 0 <= start - self._start < self._held.size:
                held = np.empty(min(self._count, self._size - start), self.dtype)
                self._source.read_run(start, held)
                self._start, self._held = start, held
            part = self._held[start - self._start :][: out.size]
            out[: part.size] = part
            start, out = start + part.size, out[part.size :]
            if start == self._start + self._held.size:
                self._held = np.empty(0, self.dtype)


def unpacking(packed: Sequential, format: str) -> Recoded:
    size, width = blocks.FORMATS[format]
    return Recoded(packed, _FLOAT32, width, size, lambda rows: blocks.unpack(rows, format))


def packing(values: Sequential, format: str) -> Recoded:
    size, width = blocks.FORMATS[format]
    return Recoded(values, _BYTE, size, width, lambda rows: blocks.pack(rows, format))
