"""One replay of a schedule, from filling its registers to giving everything back to the pool."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import jax

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.execution.hot import HotRows
from accelbuf.execution.lease import Lease
from accelbuf.execution.replay import Replay
from accelbuf.execution.reservation import Reservation
from accelbuf.execution.slots import Slot
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.tiers.media import Medium, Shifted
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.tiers.segments import Segments
from accelbuf.memory.transports.base import Transport
from accelbuf.planning.ir.program import Row
from accelbuf.scheduling.commands import Register, Tier
from accelbuf.scheduling.scheduler import Schedule
from accelbuf.tensor_type import TensorType


class Session:
    """One replay, as a context manager. Without a `commit`, the arguments keep their old values.

    The exception is `atomic=False`: once the call has consumed any of its state, all of it is lost.
    """

    def __init__(
        self,
        memory: Memory,
        transport: Transport,
        lease: Lease,
        schedule: Schedule,
        blocks: Reservation,
        on_step: Callable[[int], object] | None,
        name: str,
    ) -> None:
        self._name = name
        self._memory, self._lease, self._schedule, self._blocks = memory, lease, schedule, blocks
        self._slots = [Slot() for _ in range(schedule.registers)]
        self._replay = Replay(memory, transport, self._slots, blocks, on_step)
        self._transfers = self._replay.transfers
        self._leased: list[Slot] = []  # the slots of the lease's storages, in order
        self._forfeited: list[int] = []  # indices in `_leased` of state under `atomic=False`
        self._state: Sequence[Storage] = ()
        self._start, self._is_committed = time.perf_counter(), False

    def __enter__(self) -> "Session":
        return self

    def run(
        self,
        storages: Sequence[Storage],
        lent: Sequence[Medium],
        shifts: Sequence[int],
        rows: Mapping[Row, Storage],
        slabs: Mapping[Register, tuple[Storage, Storage, int]],
        types: Sequence[TensorType],
        state: Sequence[Storage],
        targets: Mapping[int, Medium],
    ) -> None:
        """Fills the registers in `Start`'s order, replays the schedule and awaits the results."""
        slots, standings = iter(self._slots[1:]), self._schedule.start.standings
        self._state = state
        for storage, standing, slot in zip(storages, standings, slots, strict=False):
            slot.storage, slot.type, slot.lower = storage, storage.type, storage.lower
            if storage.array is not None:
                slot.array, slot.mapped, slot.shared = storage.array, storage.mapped, storage.shared
            if standing.tier is Tier.CACHED:
                slot.file = storage.disk
            if standing.forfeited:
                self._transfers.shelf.forfeit(storage)
        for medium, slot in zip(lent, slots, strict=False):
            slot.lower = medium
        for shift, slot in zip(shifts, slots, strict=False):
            slot.shift = shift
        self._leased = self._slots[1 : len(storages) + 1]
        self._forfeited = [at for at, each in enumerate(standings) if each.forfeited]
        for at, register in self._schedule.targets.items():
            self._slots[register].lower = targets[at]
        for row, storage in rows.items():
            self._leased.append(slot := self._slots[self._schedule.rows[row]])
            slot.storage, slot.type, slot.array = storage, storage.type, storage.array
            if row in self._schedule.apart:
                stack: Any = storages[self._schedule.start.arrays[row.input]].disk
                each = storage.type.raw_layout.size // (row.height or 1)
                storage.disk = Shifted(stack, row.number * each)
                slot.lower, slot.file = storage.lower, storage.host and storage.disk
        for register, (table, slab, scratch) in slabs.items():
            self._blocks.claim(scratch + slab.type.device_bytes * (slab.array is None))
            hot = self._transfers.hot[register] = HotRows(table, slab, scratch)
            self._leased.append(hot.slot)
        unchecked = _unchecked() if backend.checks_values() else contextlib.nullcontext()
        with unchecked, jax.core.eval_context():
            self._replay.follow(self._schedule.commands)
        self._finish(types, state)

    def readers(self, types: Sequence[TensorType]) -> Iterator[Callable[[Layout], HostArray]]:
        """For each result, a function that reads a raw layout of it."""
        slots = (self._slots[register] for register in self._schedule.outputs)
        return map(self._transfers.reader, slots, types)

    def commit(self, types: Sequence[TensorType], state: Sequence[Storage]) -> list[Storage]:
        """Records the results, `state` first, all at once. Omits those written to a target."""
        memory, lease, slots, shelf = self._memory, self._lease, self._slots, self._transfers.shelf
        self._transfers.crew.close()
        with memory:
            memory.check_open()
            self._is_committed = True
            shelf.disown()
            for at in self._forfeited:  # a forfeited input's slot may hold a result by now
                self._leased[at] = Slot()
            lease.give_back(self._leased, shelf, failed=False)
            lease.keep_idle(self._blocks)
            outputs = self._outputs(types, state)
            return [lease.adopt(type, slots[at], shelf, into) for at, type, into in outputs]

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        try:
            if not self._is_committed:
                # The traceback's frames would keep alive arrays that are about to leave the ledger.
                traceback.clear_frames(frames)
                explains = isinstance(error, Exception)
                self._replay.abandon(explains=explains, is_atomic=not self._forfeited)
        finally:
            memory, transfers = self._memory, self._transfers
            self._replay.close()
            replaced = {} if self._is_committed else transfers.journal.undo()
            with memory:
                if not self._is_committed:
                    if self._has_lost_state():
                        self._lease.lose(self._state, self._name)
                    self._lease.give_back(self._leased, transfers.shelf, failed=True)
                    self._lease.replace_lower(replaced)
                transfers.journal.clear()
                transfers.shelf.clear()
                memory.history.add(transfers.record, self._lease.devices, self._start)
            self._slots.clear()
            self._leased.clear()
            transfers.hot.clear()
            self._blocks.idle.clear()

    def _has_lost_state(self) -> bool:
        for slot in map(self._leased.__getitem__, self._forfeited):
            storage: Any = slot.storage
            is_as_found = slot.array is not None and slot.array is storage.array
            is_resident = is_as_found and not slot.array.is_deleted()
            if not (is_resident or slot.lower or storage.lower):
                return True
        return bool(self._forfeited) and self._transfers.shelf.has_overwritten

    def _outputs(
        self, types: Sequence[TensorType], state: Sequence[Storage]
    ) -> list[tuple[Register, TensorType, Any]]:
        """The results that stay in the pool, each with any state storage that it updates."""
        outputs = itertools.zip_longest(self._schedule.outputs, types, state)
        return [each for at, each in enumerate(outputs) if at not in self._schedule.targets]

    def _finish(self, types: Sequence[TensorType], state: Sequence[Storage]) -> None:
        transfers, users = self._transfers, self._transfers.shelf.users
        own = (
            {slot.storage: slot.lower for slot in self._leased}
            if transfers.shelf.handed_over
            else {}
        )
        for register, type, old in self._outputs(types, state):
            slot = self._slots[register]
            if slot.maker is None and (array := transfers.arrived(slot)) is not None:
                array.block_until_ready()  # an upload that no step has used may yet fail
            shared = slot.lower
            is_in_place = shared in transfers.shelf.handed_over and shared is own.get(old)
            if shared is not None and users.get(shared) != 1 and not is_in_place:
                source = Region(shared, type.raw_layout, type)
                slot.lower = transfers.copy_of(source, Tier.HOST) if slot.array is None else None
                transfers.shelf.drop(shared)
        jax.block_until_ready([hot.slot.array for hot in transfers.hot.values()])
        for slot in self._leased:
            if slot.arriving is not None:
                transfers.arrived(slot)
            if isinstance(cache := slot.lower, Segments) and cache.source is not None:
                transfers.crew.write([cache], cache.complete)
        transfers.crew.finish()


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    """Turns off JAX's NaN checks, which would raise only after a step's inputs were donated."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
