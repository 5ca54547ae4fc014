"""Keeps the old values of what is overwritten off the device, so that a failure can be undone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from accelbuf.dtypes import HostArray
from accelbuf.errors import StorageError
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import CHUNK, InMemory, Medium, selected_shape
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.tiers.spill import SpillFile
from accelbuf.tensor_type import TensorType

_LEAST_ROOM = 2 * CHUNK
_HOST_SHARE = 32  # old values may take 1/32 of host_budget in memory, on top of that budget

Replacements = dict[Medium, Medium | None]
"""For each medium whose disk failed, its old values in memory; None if they could not be read."""


class _Part(NamedTuple):
    layout: Layout
    rows: HostArray | None
    old: Medium


@dataclass
class _Entry:
    type: TensorType
    parts: list[_Part] = field(default_factory=list)
    held: int = 0  # bytes of `parts` that are in memory
    spilled: int = 0  # bytes of `parts` that are in the spill file
    whole: Medium | None = None  # a copy of all the old values, which replaces `parts`


class Journal:
    """An undo log of overwritten values, kept in memory at first and then in the spill file.

    One copy of a whole array replaces its parts once those spilled would exceed its size, or once
    row indices, which stay in memory, take too much room. The copy is made from the parts, so for a
    moment the file holds both: at most twice the array. If the disk has no room for that, `keep`
    raises before the write, and the parts can still be undone.
    """

    def __init__(self, spill: SpillFile, host_budget: int) -> None:
        self._spill, self._room = spill, max(host_budget // _HOST_SHARE, _LEAST_ROOM)
        self._entries: dict[Medium, _Entry] = {}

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
        old: Medium = InMemory(values.reshape(-1))
        held = 0 if rows is None else rows.nbytes
        all_held = sum(each.held for each in self._entries.values())
        if all_held + held + values.nbytes <= self._room:
            held += values.nbytes
        elif entry.spilled + values.nbytes <= type.nbytes and entry.held + held <= 2 * self._room:
            with self._extent(values.nbytes, type) as old:
                old.write(Layout.dense(values.shape), values)
            entry.spilled += values.nbytes
        else:
            with self._extent(type.nbytes, type) as whole:
                _copy(medium, whole, type)
                _restore(entry, whole)
            _release(entry)
            self._entries[medium] = _Entry(type, whole=whole)
            return
        entry.parts.append(_Part(layout, rows, old))
        entry.held += held

    def undo(self) -> Replacements:
        """Restores the old values, and says which media could not take them back."""
        replaced: Replacements = {}
        for medium, entry in self._entries.items():
            try:
                _restore(entry, medium)
            except StorageError:
                replaced[medium] = None
                with contextlib.suppress(StorageError, MemoryError):
                    whole = Layout.dense((entry.type.raw_layout.size,))
                    flat = medium.get(whole, entry.type.raw_dtype)
                    _restore(entry, copy := InMemory(flat))
                    replaced[medium] = copy
        return replaced

    def clear(self) -> None:
        """Discards the log, and releases its disk space."""
        while self._entries:
            _release(self._entries.popitem()[1])

    @contextlib.contextmanager
    def _extent(self, nbytes: int, type: TensorType) -> Iterator[Medium]:
        """Space in the spill file, which is released if filling it fails."""
        extent = self._spill.allocate(nbytes, type.raw_dtype)
        try:
            yield extent
        except BaseException:
            extent.release(reuse=False)
            raise


def _release(entry: _Entry) -> None:
    while entry.parts:
        entry.parts.pop().old.release(reuse=False)
    if entry.whole is not None:
        entry.whole.release(reuse=False)


def _restore(entry: _Entry, medium: Medium) -> None:
    if entry.whole is not None:
        _copy(entry.whole, medium, entry.type)
    for layout, rows, old in reversed(entry.parts):
        values = old.get(Layout.dense(selected_shape(layout, rows)), entry.type.raw_dtype)
        medium.put(layout, values, rows)


def _copy(source: Medium, target: Medium, type: TensorType) -> None:
    region = Region(source, type.raw_layout, type)
    for box in region.boxes():
        region.copy_into(target, type.raw_layout, box)
