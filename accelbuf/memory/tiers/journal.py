"""Keeps the old values of what is overwritten off the device, so that a failure can be undone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.errors import StorageError
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import CHUNK, InMemory, Medium
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.tiers.spill import SpillFile
from accelbuf.tensor_type import TensorType

_LEAST_ROOM = 2 * CHUNK
_HOST_SHARE = 32  # old values may take 1/32 of host_budget in memory, on top of that budget


class _Part(NamedTuple):
    layout: Layout
    rows: HostArray | None
    shape: tuple[int, ...]
    old: Medium


@dataclass
class _Entry:
    type: TensorType
    parts: list[_Part] = field(default_factory=list)
    spilled: int = 0  # bytes of `parts` that are in the spill file
    whole: Medium | None = None  # a copy of all the old values, which replaces `parts`


class Journal:
    """An undo log of overwritten values, kept in memory at first and then in the spill file.

    One copy of a whole array replaces its parts once those spilled would exceed its size, or once
    row indices, which stay in memory, take too much room.
    """

    def __init__(self, spill: SpillFile, host_budget: int) -> None:
        self._spill, self._room = spill, max(host_budget // _HOST_SHARE, _LEAST_ROOM)
        self._entries: dict[Medium, _Entry] = {}
        self._held = 0  # bytes in memory
        self._extents: list[Medium] = []

    def keep(
        self,
        medium: Medium,
        type: TensorType,
        layout: Layout,
        rows: HostArray | None,
        values: HostArray,
    ) -> None:
        """Logs `values`, the contents of `layout` or its `rows` in `medium`, before a write."""
        entry = self._entries.setdefault(medium, _Entry(type))
        if entry.whole is not None:
            return
        self._held += 0 if rows is None else rows.nbytes
        old: Medium = InMemory(values.reshape(-1))
        if self._held + values.nbytes <= self._room:
            self._held += values.nbytes
        elif entry.spilled + values.nbytes <= type.nbytes and self._held <= 2 * self._room:
            old = self._extent(values.nbytes, type)
            old.write(Layout.dense(values.shape), values)
            entry.spilled += values.nbytes
        else:
            _copy(medium, whole := self._extent(type.nbytes, type), type)
            _restore(entry, whole)
            entry.whole, entry.parts = whole, []
            return
        entry.parts.append(_Part(layout, rows, values.shape, old))

    def undo(self) -> dict[Medium, Medium]:
        """Restores the old values. Returns in-memory replacements for media whose disk failed."""
        replaced: dict[Medium, Medium] = {}
        for medium, entry in self._entries.items():
            try:
                _restore(entry, medium)
            except StorageError:
                flat = np.empty(entry.type.raw_layout.size, entry.type.raw_dtype)
                medium.read(Layout.dense(flat.shape), flat)
                _restore(entry, replaced.setdefault(medium, InMemory(flat)))
        return replaced

    def clear(self) -> None:
        """Discards the log, and releases its disk space. Called under the pool's lock."""
        while self._extents:
            self._extents.pop().release(reuse=False)
        self._entries.clear()

    def _extent(self, nbytes: int, type: TensorType) -> Medium:
        self._extents.append(self._spill.allocate(nbytes, type.raw_dtype))
        return self._extents[-1]


def _restore(entry: _Entry, medium: Medium) -> None:
    if entry.whole is not None:
        _copy(entry.whole, medium, entry.type)
    for layout, rows, shape, old in reversed(entry.parts):
        old.read(Layout.dense(shape), values := np.empty(shape, entry.type.raw_dtype))
        if rows is None:
            medium.write(layout, values)
        else:
            medium.write_rows(layout, rows, values)


def _copy(source: Medium, target: Medium, type: TensorType) -> None:
    region = Region(source, type.raw_layout, type)
    for box in region.boxes():
        region.copy_into(target, type.raw_layout, box)
