"""Carries out the commands that move, make or give up a value's copies."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.execution import scatter
from accelbuf.execution.hot import HotRows
from accelbuf.execution.reservation import Reservation
from accelbuf.execution.shelf import Shelf
from accelbuf.execution.slots import Slot
from accelbuf.layout.strided import Layout
from accelbuf.memory import limits
from accelbuf.memory.allocator.history import Record
from accelbuf.memory.allocator.idle import Block
from accelbuf.memory.allocator.ledger import is_reusable
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.tiers.journal import Journal
from accelbuf.memory.tiers.media import InMemory, Medium
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.transports.base import Landing, Transport
from accelbuf.memory.transports.crew import Crew, result
from accelbuf.scheduling import commands as c
from accelbuf.scheduling.commands import Load, Part, Register, Tier
from accelbuf.sizes import MiB
from accelbuf.tensor_type import TensorType

_LEAST_TRIMMED = 16 * MiB
_MOST_UNWRITTEN = 256 * MiB  # cap on downloaded bytes queued for writing, outside both budgets


class Transfers:
    def __init__(
        self, memory: Memory, transport: Transport, slots: list[Slot], blocks: Reservation
    ) -> None:
        self._memory, self._transport, self._slots, self._blocks = memory, transport, slots, blocks
        self.crew = Crew(min(memory.budget // 16, _MOST_UNWRITTEN))
        self.shelf = Shelf(memory, self.crew)
        self.hot: dict[Register, HotRows] = {}  # row caches, by their table's register
        self.journal, self.record = Journal(memory.spill, memory.host.budget), Record()
        self._untrimmed = 0  # bytes staged on the host since the last `malloc_trim`
        self._others = memory.ledger.most_used() - blocks.reserved

    def log(self, kind: str, name: str, start: float, nbytes: int) -> float:
        now, memory = time.perf_counter(), self._memory
        figures = self._others + self._blocks.used, memory.host.used, memory.spill.used
        self.record.events.append((kind, name, start, now, nbytes, *figures))
        return now

    def place(self, part: Part) -> tuple[Layout, HostArray | None]:
        """The part's layout at its current offset, and its row indices, clipped to bounds."""
        layout, rows = part.layout, None
        if shift := self._slots[part.shift].shift:
            layout = Layout(layout.shape, layout.strides, layout.offset + shift)
        if part.rows:
            ids, count = self._slots[part.rows].fetched, layout.shape[0]
            rows = np.asarray((ids.astype(np.int64) + count * (ids < 0)).clip(0, count - 1))
        return layout, rows

    def arrived(self, slot: Slot) -> Any:
        """The slot's array, once a thread that was filling it has finished."""
        if slot.arriving is not None:
            future, at = slot.arriving
            start = time.perf_counter()
            slot.array, slot.arriving = result(future)[at], None
            self.record.waited += time.perf_counter() - start
        return slot.array

    def reader(self, slot: Slot, type: TensorType) -> Callable[[Layout], HostArray]:
        """Waits for the slot's values, and gives a function that reads them on this thread."""
        medium = slot.lower or self._on_host(slot)
        self.crew.settle(medium)

        def read(layout: Layout) -> HostArray:
            medium.read(layout, values := np.empty(layout.shape, type.raw_dtype))
            return values

        return read

    def copy_of(self, source: Region, tier: Tier) -> Medium:
        medium = self.shelf.new(source.type, tier)
        self._start_copy(source, medium, source.type.raw_layout)
        return medium

    def by_way_of_host(self, target: Register, source: Part) -> None:
        """Uploads a part of a resident array from its lower copy, or a temporary host copy."""
        array = self._slots[source.array]
        self._slots[target].staged = None
        lower, array.lower = array.lower, array.lower or self._on_host(array)
        try:
            self._upload([Load(target, source)], 0)
        finally:
            array.lower = lower

    def _region(self, part: Part) -> Region:
        medium: Any = self._slots[part.array].lower
        if not (part.shift or part.rows):
            return Region(medium, part.layout, part.type)
        layout, rows = self.place(part)
        return Region(medium, layout, part.type, rows)

    def _read(self, target: Register, source: Part) -> None:
        slot = self._slots[target]
        if slot.array is None and slot.arriving is None and slot.staged is None:
            slot.staged = self._transport.read(self.crew, self._region(source))

    def _upload(self, loads: Sequence[Load], position: int) -> None:
        slots, record, reuses_blocks = self._slots, self.record, self._transport.reuses_blocks
        targets, staged, landings, nbytes = [], [], [], 0
        for target, source, read_only in loads:
            slot, type = slots[target], source.type
            if slot.array is not None or slot.arriving is not None:
                continue
            if source.rows and source.array in self.hot and self._from_slab(slot, source):
                continue
            targets.append(slot)
            staged.append(slot.staged or self._transport.read(self.crew, self._region(source)))
            slot.type, slot.staged = type, None
            if reuses_blocks:
                landings.append(landing := self._landing(type, read_only))
                slot.mapped = landing is not None and landing.mapped
            nbytes += type.device_bytes
            record.uploaded += type.upload_bytes
            if target != source.array:
                slots[source.array].excerpted += type.nbytes
        if not targets:
            return
        self._blocks.claim(nbytes)
        start = time.perf_counter()
        made: Any = self._transport.upload(self.crew, staged, landings)
        record.waited += time.perf_counter() - start
        for at, slot in enumerate(targets):
            if made.__class__ is list:
                slot.array = made[at]
            else:
                slot.arriving = made, at
            start = self.log("upload", slot.label, start, slot.type.upload_bytes)

    def _from_slab(self, slot: Slot, source: Part) -> bool:
        def bring(region: Region) -> jax.Array:
            start, nbytes = time.perf_counter(), region.type.upload_bytes
            self.crew.settle(region.medium)
            (array,) = self._transport.bring([region], [None])
            self.record.uploaded += nbytes
            self.record.waited += self.log("upload", region.type.text, start, nbytes) - start
            return array

        if (array := self.hot[source.array].take(self._region(source), bring)) is not None:
            self._blocks.claim(source.type.device_bytes)
            slot.array, slot.type, slot.mapped = array, source.type, False
        return array is not None

    def _landing(self, type: TensorType, read_only: bool) -> Landing | None:
        if not (is_reusable(type) and self._transport.is_addressable(type)):
            return None
        mapped = read_only and not type.is_sharded
        idle = self._blocks.take(type.kind, may_be_mapped=mapped)
        return Landing(None, mapped) if idle is None else Landing(idle.array, idle.mapped)

    def _download(
        self, source: Register, target: Part, ticket: Register, tier: Tier | None, position: int
    ) -> None:
        slot, start = self._slots[source], time.perf_counter()
        if tier is None:
            region = self._region(target)
        elif slot.lower is None:
            region = Region(self.shelf.new(target.type, tier), target.layout, target.type)
        else:
            return
        array = slot.array if slot.arriving is None else self.arrived(slot)
        token = self._transport.download(self.crew, array, region)
        self._slots[ticket].leaving = array, region, token, tier, slot.label, start

    def _finish(self, ticket: Register, durable: bool, source: Register) -> None:
        slot = self._slots[ticket]
        if slot.leaving is None:
            return
        array, region, token, tier, label, start = slot.leaving
        before = time.perf_counter()
        self._transport.finish(self.crew, array, region, token)
        if durable:
            self.crew.settle(region.medium)
        slot.leaving = None
        if tier is not None:
            slot.lower = region.medium
        self.record.downloaded += region.type.nbytes
        if not self._transport.reuses_blocks:
            self._passed(region.type.nbytes)
        end = self.log("download", label, start, region.type.nbytes)
        self.record.waited += end - before

    def _fetch(self, target: Register, source: Part, position: int) -> None:
        slot, layout = self._slots[source.array], self.place(source)[0]
        is_whole = slot.lower is None and layout == slot.type.raw_layout
        values = self._downloaded(slot) if is_whole else self.reader(slot, source.type)(layout)
        self._slots[target].fetched = values.reshape(source.type.raw_shape)

    def _on_host(self, slot: Slot) -> Medium:
        return InMemory(self._downloaded(slot).reshape(-1))

    def _downloaded(self, slot: Slot) -> HostArray:
        type, start = slot.type, time.perf_counter()
        values = np.empty(type.raw_shape, type.raw_dtype)
        for box, shard in self._transport.shards(type, self.arrived(slot)):
            values[box] = shard
        self.record.downloaded += type.nbytes
        self.log("download", slot.label, start, type.nbytes)
        return values

    def _blank(self, target: Register, type: TensorType, tier: Tier) -> None:
        self._slots[target].lower = self.shelf.new(type, tier)

    def _copy(self, source: Part, target: Part) -> None:
        medium, layout, *_ = self._region(target)
        self._start_copy(self._region(source), medium, layout)

    def _start_copy(self, source: Region, medium: Medium, layout: Layout) -> None:
        for box in source.boxes():  # one job a box, so that Ctrl-C need not wait for the whole copy
            job = functools.partial(source.copy_into, medium, layout, box)
            self.crew.write([source.medium, medium], job)

    def _share(self, target: Register, source: Register, hands_over: bool) -> None:
        slot = self._slots[source]
        medium = self._slots[target].lower = slot.file or slot.lower  # a file's host copy may go
        assert medium is not None
        self.shelf.share(medium, hands_over=hands_over)

    def _recycle(self, target: Register, source: Register) -> None:
        self._share(target, source, False)
        medium: Any = self._slots[target].lower
        self.crew.settle(medium)  # an earlier transfer may still be reading the medium
        self.shelf.has_overwritten = True

    def _patch(
        self,
        target: Register,
        type: TensorType,
        starts: Register,
        windows: Register,
        axes: tuple[int, ...],
        combine: str,
        uploads: Sequence[Register],
    ) -> None:
        slots, shelf, start = self._slots, self.shelf, time.perf_counter()
        slot, medium = slots[target], slots[target].lower
        assert medium is not None
        if not shelf.is_private(medium):
            slot.lower = self.copy_of(Region(medium, type.raw_layout, type), Tier.HOST)
            shelf.drop(medium)
            medium = slot.lower
        shelf.has_overwritten = True
        self.crew.settle(medium)
        jax.block_until_ready([self.arrived(slots[register]) for register in uploads])
        parts, slot.staged = (slots[starts].fetched, slots[windows].fetched), None
        slots[starts].fetched = slots[windows].fetched = None
        region = Region(medium, type.raw_layout, type)
        journal = self.journal if medium in shelf.handed_over else None
        scatter.patch(region, *parts, axes, combine, journal)
        self.record.waited += time.perf_counter() - start

    def _cache(self, target: Register, type: TensorType) -> None:
        slot = self._slots[target]
        if slot.file is None and slot.lower and (copy := self.shelf.cache(type, slot.lower)):
            slot.file, slot.lower = slot.lower, copy

    def _uncache(self, target: Register) -> None:
        slot = self._slots[target]
        if slot.file is not None and slot.lower is not None:
            self.crew.settle(slot.lower)
            self.shelf.drop(slot.lower)
            if slot.storage is not None:  # the host copy may be the storage's, from an earlier call
                with self._memory:
                    self._memory.drop_lower(slot.storage, disk=False)
            slot.lower, slot.file = slot.file, None

    def _free(self, targets: Sequence[Register]) -> None:
        blocks, reuses_blocks = self._blocks, self._transport.reuses_blocks
        for target in targets:
            slot = self._slots[target]
            array = slot.array if slot.arriving is None else self.arrived(slot)
            if array is None:
                continue
            slot.array = slot.maker = None
            blocks.used -= slot.type.device_bytes
            if reuses_blocks and not slot.shared and is_reusable(slot.type):
                blocks.idle.add(Block(array, slot.type.kind, False, slot.mapped))
            else:
                array.delete()
            slot.mapped = slot.shared = False
            if not reuses_blocks:
                self._passed(slot.type.nbytes)

    def _passed(self, nbytes: int) -> None:
        """Counts staged bytes, and trims glibc's heaps now and then if the host tier is full."""
        host, self._untrimmed = self._memory.host, self._untrimmed + nbytes
        most = min(max(host.budget // 16, _LEAST_TRIMMED), _MOST_UNWRITTEN)
        if self._untrimmed > most and host.peak * 2 > host.budget:
            self._untrimmed = 0
            limits.trim()

    def _drop(self, targets: Sequence[Register]) -> None:
        for target in targets:
            slot = self._slots[target]
            slot.staged = None
            if slot.lower is not None:
                self.shelf.drop(slot.lower)
                slot.lower = None

    ACTIONS: ClassVar[dict[type, Callable[..., None]]] = {
        c.Read: _read,
        c.Upload: _upload,
        c.Download: _download,
        c.Finish: _finish,
        c.Fetch: _fetch,
        c.Blank: _blank,
        c.Copy: _copy,
        c.Share: _share,
        c.Recycle: _recycle,
        c.Patch: _patch,
        c.Cache: _cache,
        c.Uncache: _uncache,
        c.Free: _free,
        c.Drop: _drop,
    }
